"""Each real engine, on real weights, behind Partywall."""

import json

import jsonschema
import pytest

from harness.partywall import audit, gateway, upstream
from harness.peers import LLAMACPP_FLAGS, llamacpp, sglang, sglang_router, vllm
from tests.support.clients import cached_tokens, call, fresh_text, sdk, user
from tests.support.forms import AS_PLACE, ONE_CALL, PLACE
from tests.support.published import once_tested

pytestmark = pytest.mark.peers

CONTEXT = 1024
ENGINES = {
    "llamacpp": lambda: llamacpp(*LLAMACPP_FLAGS, "--ctx-size", 2 * CONTEXT),
    "vllm": lambda: vllm("--enable-prompt-tokens-details", "--max-model-len", CONTEXT),
    "sglang": lambda: sglang("--enable-cache-report", "--context-length", CONTEXT),
}
FRANCE = user("What is the capital of France?")


@pytest.fixture(scope="module", params=ENGINES)
def server(request):
    with (
        ENGINES[request.param]() as engine,
        gateway({"@cf/acme/small": upstream(request.param, engine)}) as server,
    ):
        (model,) = once_tested(server)
        assert (model["state"], model["cause"], model["context"]) == ("serving", None, CONTEXT)
        server.engine = engine
        server.runtime = request.param
        yield server


def test_the_sdk_works(server):
    def chat(**fields):
        fields = {"temperature": 0, "max_tokens": 12, **fields}
        return sdk(server).chat.completions.create(model=server.model, messages=FRANCE, **fields)

    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chat(stream=True))
    scored = chat(logprobs=True, top_logprobs=3, stop="Paris", n=2).choices
    assert [(choice.index, choice.finish_reason) for choice in scored] == [(0, "stop"), (1, "stop")]
    assert len(scored[0].logprobs.content[0].top_logprobs) == 3
    # Seeding needs SGLang's compiled kernels, which the CPU install lacks. Without them it dies.
    seed = None if server.runtime == "sglang" else -1
    sampled = chat(
        temperature=1.5, top_p=0.9, seed=seed, logit_bias={"17": 100}, extra_body={"top_k": 5}
    )
    assert set(sampled.choices[0].message.content) == {"!"}


def test_tools_and_schemas(server):
    ask = {"model": server.model, "messages": user("Time in Oslo?"), "temperature": 0}
    reply = sdk(server).chat.completions.create(**ask, response_format=AS_PLACE, max_tokens=200)
    jsonschema.validate(json.loads(reply.choices[0].message.content), PLACE)
    with sdk(server).chat.completions.stream(**ask, **ONE_CALL, max_tokens=200) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, sdk(server).chat.completions.create(**ask, **ONE_CALL, max_tokens=200)):
        (made,) = reply.choices[0].message.tool_calls
        assert (made.function.name, reply.choices[0].finish_reason) == ("get_time", "tool_calls")
        jsonschema.validate(json.loads(made.function.arguments), PLACE)


def test_text_completions(server):
    body = {"prompt": ["The capital of France is", [504, 3575]], "max_tokens": 2, "logprobs": 2}
    first, second = call(server, "/v1/completions", body | {"temperature": 0}).json()["choices"]
    assert first["logprobs"]["tokens"][0] == " Paris"
    assert len(second["logprobs"]["token_logprobs"]) == 2


def test_the_ends_of_the_vocabulary_and_the_context(server):
    def status(prompt, **fields):
        return call(server, "/v1/completions", {"prompt": prompt, **fields}).status_code

    assert [status([49151]), status([49152]), status([500] * CONTEXT)] == [200, 400, 400]
    assert status([500] * (CONTEXT - 8), max_tokens=8, ignore_eos=True) == 200


def test_a_tenant_still_hits_its_own_cache(server):
    messages = user(fresh_text(300))
    assert [cached_tokens(server, messages, key) > 200 for key in (0, 1, 0)] == [False, False, True]


def test_it_leaks_directly_and_not_through_partywall(server):
    report = audit(server, "--context", CONTEXT)
    print({name: probe["verdict"] for name, probe in report["probes"].items()})
    assert report["verdict"] == report["probes"]["shared-cache"]["verdict"] == "no_leak_found"
    assert audit(server.engine, "--probes", "shared-cache")["verdict"] == "leak"


def test_sglang_behind_its_router_is_refused():
    with (
        ENGINES["sglang"]() as worker,
        sglang_router(worker) as router,
        gateway({"small": upstream("sglang", router, upstream_model=worker.model)}) as server,
    ):
        (model,) = once_tested(server)
    assert model["state"] == "refused"
    assert "on /v1/chat/completions, one domain hits another's cache" in model["cause"]


def test_sglang_that_cuts_long_prompts_is_refused():
    flags = ["--enable-cache-report", "--context-length", CONTEXT, "--allow-auto-truncate"]
    with sglang(*flags) as engine, gateway({"small": upstream("sglang", engine)}) as server:
        assert "--allow-auto-truncate" in once_tested(server)[0]["cause"]
