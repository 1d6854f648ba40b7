"""Serving a GGUF file, from a disk or from a stand-in for the hub, and verifying its receipts."""

import hashlib
import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web

from harness.gguf import gguf_of, quantised
from harness.models import SMALL
from harness.partywall import gateway, partywall
from partywall.engine.host import choose_kernels
from partywall.errors import SetupError
from partywall.receipt_check import check_receipt
from partywall.runtimes.embedded.loading import Host
from tests.support.clients import call, command, refusal, user
from tests.support.gguf_files import converted, rewritten
from tests.support.marks import briefly
from tests.support.proxy import proxy

CHAT = "/v1/chat/completions"
REPO = "some/model-GGUF"
COMMIT = "a" * 40
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


@pytest.fixture
def file(tmp_path_factory):
    return converted(tmp_path_factory.getbasetemp())["llama"]


def exchange(server, **fields):
    request = {"model": server.model, "messages": user("Is it cold in Oslo?"), **fields}
    return {"request": request, "response": call(server, CHAT, request).json()}


def message_in(record):
    return record["response"]["choices"][0]["message"]


@contextmanager
def hub(files, home):
    def answer(request, _):
        match request.path.replace(f"/{REPO}", "/ours").split("/")[1:]:
            case ["api", "models", "ours", "tree", _]:
                listed = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
                return web.json_response(listed)
            case ["ours", "resolve", _, *parts] if data := files.get("/".join(parts)):
                headers = {"x-repo-commit": COMMIT, "etag": hashlib.sha1(data).hexdigest()}
                return web.Response(body=data, headers=headers)
        code = "EntryNotFound" if REPO in request.path else "RepoNotFound"
        return web.Response(status=404, headers={"x-error-code": code})

    with proxy(SimpleNamespace(model=REPO, keys=[]), intercept=answer) as server:
        yield {"HF_ENDPOINT": server.origin, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}


def test_a_file_alone_serves_chat_schemas_and_tools_with_receipts(file, tmp_path, monkeypatch):
    model = quantised(file, "Q4_K_M")
    schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    with partywall(model, "--context", 2048, "--threads", 1, tenants=["a"]) as server:
        chat = exchange(server, max_tokens=8)
        shaped = exchange(server, response_format=schema)
        called = exchange(server, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert json.loads(message_in(shaped)["content"])["city"] in ("Oslo", "Lima")
    assert message_in(called)["tool_calls"][0]["function"]["name"] == "weather"
    receipt = chat["response"]["receipt"]
    assert (receipt["source"], receipt["revision"], receipt["arithmetic"]) == (str(model), None, 4)

    monkeypatch.setenv("PARTYWALL_CACHE", str(tmp_path / "empty"))
    host = Host(choose_kernels("portable"), 1, 2**31)
    assert all(check_receipt(record, host).matches for record in (chat, shaped, called))
    (copy := tmp_path / "with-no-suffix").write_bytes(model.read_bytes())
    assert check_receipt(chat, host, source=str(copy)).matches
    with pytest.raises(SetupError, match="does not name the weights"):
        check_receipt(chat, host, source=str(quantised(file, "Q4_0")))


@pytest.mark.long
def test_a_split_comes_from_the_hub_by_its_type_and_then_starts_offline(file, tmp_path):
    rewritten(file, tmp_path / "m-F32.gguf", split_max_tensors=12)
    files = {f"f32/{part.name}": part.read_bytes() for part in tmp_path.glob("m-*.gguf")}
    files |= dict.fromkeys(["m-Q8_0.gguf", "mmproj-F32.gguf"], b"not wanted")
    with hub(files, tmp_path / "home") as env:
        with partywall(f"{REPO}:f32", env=env) as server:
            record = exchange(server, max_tokens=4)
        (saved := tmp_path / "saved.json").write_text(json.dumps(record))
        elsewhere = {"HF_HOME": str(tmp_path / "other"), "PARTYWALL_CACHE": str(tmp_path / "empty")}
        result = command("verify", saved, env=env | elsewhere)
    assert result.stdout.startswith("Match:"), result.stderr
    named = (f"{REPO}/f32/m-F32-00001-of-00002.gguf", COMMIT)
    with partywall(f"{REPO}:f32", env=env | {"HF_HUB_OFFLINE": "1"}) as server:
        offline = exchange(server, max_tokens=4)
    for receipt in (one["response"]["receipt"] for one in (record, offline)):
        assert (receipt["source"], receipt["revision"]) == named


@pytest.mark.parametrize(
    ("source", "words"),
    briefly(
        (f"{REPO}:Q4_0", "architecture: 'mamba'; the embedded engine reads llama, "),
        (f"{REPO}/m-Q4_0.gguf", 'runtime = "llamacpp"'),
        (f"{REPO}:Q6_K", f"has no Q6_K file; give {REPO}/FILE, with one of m-Q4_0.gguf, m-Q8"),
        (f"{REPO}:Q8_0", "has several Q8_0 files"),
        (f"{REPO}/other.gguf", "has no other.gguf"),
        (REPO, f"for GGUF, give a type, as in {REPO}:Q4_K_M"),
        ("no/where:Q4_0", "neither a folder nor a model on the hub"),
    ),
)
def test_what_the_hub_has_not_or_we_cannot_serve_is_refused_with_no_download(
    file, tmp_path, source, words
):
    data = rewritten(file, tmp_path / "a.gguf", {"general.architecture": "mamba"}).read_bytes()
    files = dict.fromkeys(["m-Q4_0.gguf", "m-Q8_0.gguf", "other-Q8_0.gguf"], data)
    with hub(files, tmp_path / "home") as env:
        assert words in refusal("serve", source, "--port", 0, env=env)
    assert list(tmp_path.glob("home/**/blobs/*")) == []


@pytest.mark.long
def test_a_real_model_answers_and_drafts_for_its_checkpoint():
    model = str(gguf_of(SMALL, "q4_k_m"))
    small = {"context": 512, "cache_mb": 64}
    models = {
        "gguf": {"source": model, **small},
        "drafted": {"source": SMALL, "draft": model, **small},
    }
    question = {"messages": user("What is the capital of France?"), "temperature": 0}
    with gateway(models) as server:
        records = [exchange(server, model=name, max_tokens=100, **question) for name in models]
    for record in records:
        assert "Paris" in message_in(record)["content"]
        assert record["response"]["choices"][0]["finish_reason"] == "stop"
        assert check_receipt(record, Host(choose_kernels(None), 2, 2**32)).matches
