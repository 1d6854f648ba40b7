"""Downloads, from a stand-in for a hub whose branch moves: the real one will not on demand."""

import hashlib
import json
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web

from harness.partywall import partywall
from partywall.engine.download_progress import download_bar
from tests.support.clients import call, refusal
from tests.support.marks import briefly
from tests.support.proxy import proxy
from tests.support.tiny import CONFIG, write_tiny_model

REPO = "some/model"
OLD, NEW = "a" * 40, "b" * 40


@contextmanager
def hub(folder, home, without=(), asked=None):
    """Only OLD has files. `main` is listed as NEW, and moves there after one download."""
    files = {file.name: file.read_bytes() for file in folder.iterdir() if file.name not in without}
    branches = {"main": OLD}

    def missing(code, **headers):
        return web.Response(status=404, headers={"x-error-code": code, **headers})

    def answer(request, _):
        match request.path.replace(f"/{REPO}", "/ours").split("/")[1:]:
            case ["api", "models", "ours", "revision", "main"]:
                return web.json_response({"id": REPO, "sha": NEW})
            case ["api", "models", "ours", "tree", commit] if commit == OLD:
                return web.json_response(
                    [
                        {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                        for name, data in files.items()
                    ]
                )
            case ["ours", "resolve", revision, name]:
                if asked is not None:
                    asked.add(name)
                if branches.get(revision, revision) != OLD:
                    return missing("RevisionNotFound")
                if name not in files:
                    return missing("EntryNotFound", **{"x-repo-commit": OLD})
                if request.method == "GET":
                    branches["main"] = NEW
                headers = {"x-repo-commit": OLD, "etag": digest(files[name])}
                return web.Response(body=files[name], headers=headers)
        return missing("RepoNotFound")

    with proxy(SimpleNamespace(model=REPO, keys=[]), intercept=answer) as server:
        yield {"HF_ENDPOINT": server.origin, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}


def digest(data):
    return hashlib.sha1(data).hexdigest()


def revision_served(env):
    with partywall(REPO, env=env) as server:
        reply = call(server, "/v1/completions", {"prompt": "a", "max_tokens": 1})
        return reply.json()["receipt"]["revision"]


def test_a_model_comes_from_one_commit_and_then_starts_offline(tmp_path):
    folder = write_tiny_model(tmp_path / "model", shards=2)
    # A shard may have any name.
    (folder / "model-1.safetensors").rename(folder / "model.safetensors-1.safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-1", "model.safetensors-1"))
    with hub(folder, tmp_path / "home") as env:
        assert revision_served(env) == OLD
    assert revision_served(env | {"HF_HUB_OFFLINE": "1"}) == OLD


@pytest.mark.parametrize(
    ("repo", "without", "words"),
    [
        (REPO, ["tokenizer.json"], "has no tokenizer.json"),
        (REPO, ["config.json"], "has no config.json"),
        (REPO, ["config.json", "tokenizer.json"], "has no config.json and no tokenizer.json"),
        ("no/where", [], "neither a folder nor a model on the hub"),
    ],
)
def test_what_the_hub_lacks_is_named(tiny_folder, tmp_path, repo, without, words):
    with hub(tiny_folder, tmp_path, without) as env:
        assert words in refusal("serve", repo, "--port", 0, env=env)


@pytest.mark.parametrize(
    ("settings", "without", "words"),
    briefly(
        ({"model_type": "mamba"}, ["tokenizer.json"], "unsupported architecture"),
        ({"quantization_config": {"quant_method": "fp8"}}, [], "its weights are quantised"),
    ),
)
def test_an_unsupported_model_is_refused_before_its_weights_with_a_recipe(
    tmp_path, settings, without, words
):
    folder = write_tiny_model(tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    asked = set()
    with hub(folder, tmp_path / "home", without, asked) as env:
        line = refusal("serve", REPO, "--port", 0, env=env)
    assert words in line
    assert f"`vllm serve {REPO} " in line
    assert "config.json" in asked
    assert "model.safetensors" not in asked


def test_a_download_leaves_no_thread_behind():
    before = set(threading.enumerate())
    download_bar(REPO, enabled=True, of_one_file=True)(total=1, unit="B").close()
    assert set(threading.enumerate()) <= before
