"""The examples in docs/architecture.md, applied to a copy of the source and then used."""

import json
import os
import re
import subprocess

import pytest

from harness.partywall import audit_command, gateway, upstream
from tests.support.clients import call, events_in
from tests.support.engine import ROOT
from tests.support.source_copy import SourceCopy
from tests.support.tiny import write_tiny_model

EXAMPLE = re.compile(
    r"```python\n# (?P<file>\S+)\n(?P<code>.*?)```\s+"
    r"```diff\n # registry.py\n (?P<table>\w+) = .\n\+(?P<line>[^\n]+)\n```",
    re.DOTALL,
)
SEED = {
    "architectures": ["SeedOssForCausalLM"],
    "model_type": "seed_oss",
    "head_dim": 8,
    "attention_bias": False,
}


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    copy = SourceCopy(tmp_path_factory.mktemp("extended"))
    examples = list(EXAMPLE.finditer((ROOT / "docs/architecture.md").read_text()))
    assert [one["table"] for one in examples] == ["APIS", "ENGINES", "MODEL_FAMILIES", "PROBES"]
    registry = copy.package / "registry.py"
    for one in examples:
        file = copy.package / one["file"]
        assert not file.exists()
        file.parent.mkdir(exist_ok=True)
        file.write_text(one["code"])
        opening = rf"(?m)^{one['table']} = .\n"
        registry.write_text(re.sub(opening, rf"\g<0>{one['line']}\n", registry.read_text()))
    return copy


@pytest.fixture(scope="module")
def extended(copy, tiny, tiny_folder, tmp_path_factory):
    seed = tmp_path_factory.mktemp("seed")
    write_tiny_model(seed)
    config = seed / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | SEED))
    models = {
        "seed": {"source": seed},
        "behind": upstream("partywall", tiny, tokenizer=tiny_folder),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", copy.env["PYTHONPATH"])
        command = [*copy.python, "-m", "partywall"]
        with gateway(models, key=tiny.keys[0], command=command) as server:
            yield server


def plain(server, model, **fields):
    request = {"inputs": "Once", "temperature": 0, "max_new_tokens": 8, **fields}
    return request, call(server, f"/plain/{model}", content=json.dumps(request))


def test_the_new_api_runs_the_new_family_and_the_new_engine(extended, tiny):
    # The family has the layers and the weights of the tiny Llama, so it must say the same.
    same = {"prompt": "Once", "temperature": 0, "max_tokens": 8}
    expected = call(tiny, "/v1/completions", same).json()["choices"][0]["text"]
    for model in ("seed", "behind"):
        assert plain(extended, model)[1].json()["text"] == expected
        chunks = events_in(plain(extended, model, stream=True)[1].text)
        assert "".join(chunk.get("text", "") for chunk in chunks) == expected


def test_the_new_api_has_its_own_errors_and_is_documented(extended):
    assert plain(extended, "seed", inputs=None)[1].json() == {"error": "`inputs` is required."}
    assert "/plain/{model}" in call(extended, "/openapi.json").json()["paths"]


def test_the_new_apis_receipts_verify(copy, extended, tmp_path):
    def status(response):
        file = tmp_path / "exchange.json"
        file.write_text(json.dumps({"request": request, "response": response}))
        command = [*copy.python, "-m", "partywall", "verify", file]
        return subprocess.run(command, env=os.environ | copy.env, check=False).returncode

    request, reply = plain(extended, "seed")
    assert [status(reply.json()), status(reply.json() | {"text": "forged"})] == [0, 1]


def test_the_new_probe_runs(copy, extended):
    command = audit_command(extended, "--yes", "--json", "--probes", "user-field")
    command["args"][:1] = copy.python
    command["env"] |= copy.env
    (probe,) = json.loads(subprocess.check_output(**command))["probes"]
    assert (probe["name"], probe["verdict"], probe["rounds"]) == ("user-field", "no_leak_found", 3)
