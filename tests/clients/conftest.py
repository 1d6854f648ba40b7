"""One model behind each runtime. Its template has a switch, and it has a `top_k` of its own."""

import json
import platform
from contextlib import ExitStack

import pytest

from harness.models import folder_of
from harness.partywall import gateway, upstream
from harness.peers import LLAMACPP_FLAGS, llamacpp, sglang, vllm
from partywall.engine.tokenizer import Tokenizer
from partywall.lab.engine_launch import flags_to_serve
from tests.support.clients import call, eventually
from tests.support.marks import briefly_only
from tests.support.tiny import TEMPLATE, write_tiny_model_for_engines

CONTEXT = 2048
UNTHINKING = "Without a thought:"
_SLOW = [pytest.mark.long, pytest.mark.engines]


def _as_the_cases_need(folder):
    switch = f"{{% if enable_thinking is false %}}{UNTHINKING}\n{{% endif %}}"
    settings = json.loads((folder_of() / "tokenizer_config.json").read_text())
    for name, content in {
        "tokenizer_config.json": settings | {"chat_template": switch + TEMPLATE},
        "generation_config.json": {"eos_token_id": 2, "do_sample": True, "top_k": 1},
    }.items():
        (folder / name).unlink(missing_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.fixture(scope="session")
def _tiny_weights(tmp_path_factory):
    return _as_the_cases_need(write_tiny_model_for_engines(tmp_path_factory.mktemp("cases")))


@pytest.fixture(scope="session")
def token(_tiny_weights):
    """The id of a text that is one token, as `logit_bias` has it."""
    tokenizer = Tokenizer(_tiny_weights)

    def id_of(text):
        (one,) = tokenizer.encode(text, add_special_tokens=False)
        return str(one)

    return id_of


def pytest_generate_tests(metafunc):
    """A module may name the runtimes of its brief run, since each takes seconds to start."""
    if "each" in metafunc.fixturenames:
        brief = getattr(metafunc.module, "BRIEF_RUNTIMES", ["embedded"])
        cases = briefly_only(brief, of=["embedded", "llamacpp"])
        cases += [pytest.param(engine, marks=_SLOW) for engine in ("sglang", "vllm")]
        metafunc.parametrize("each", cases, indirect=True, scope="module")


@pytest.fixture(scope="module")
def each(request, _tiny_weights, tmp_path_factory, long):
    """A gateway. On the embedded runtime, every reply is replayed before it is sent."""
    runtime = request.param
    with ExitStack() as stack:
        if runtime == "embedded":
            table = {"source": _tiny_weights, "context": CONTEXT, "replay": "hold"}
        elif runtime == "llamacpp":
            flags = [*LLAMACPP_FLAGS, "--threads", 1]
            table = upstream(runtime, stack.enter_context(llamacpp(*flags, model=_tiny_weights)))
        else:
            if platform.machine() != "x86_64":
                pytest.skip("the engines' CPU builds are installed only on x86-64")
            folder = tmp_path_factory.mktemp("real")
            for file in folder_of().iterdir():
                (folder / file.name).symlink_to(file)
            start = {"sglang": sglang, "vllm": vllm}[runtime]
            flags = flags_to_serve(runtime, CONTEXT, 4 * CONTEXT)
            engine = start(*flags, model=_as_the_cases_need(folder), dtype="float32")
            table = upstream(runtime, stack.enter_context(engine))
        server = stack.enter_context(gateway({"m": table}, "--threads", 1))
        eventually(lambda: call(server, "/ready").status_code == 200, patience=600)
        server.runtime = runtime
        server.verifies_all = long
        yield server
        assert "Traceback" not in server.output()
        assert call(server, "/ready").status_code == 200, "an honest request stopped the model"
