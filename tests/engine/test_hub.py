"""Downloads, from a stand-in for a hub whose branch moves: the real one will not on demand."""

import hashlib
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web

from harness.partywall import partywall
from tests.support.clients import call, refusal
from tests.support.proxy import proxy

REPO = "some/model"
OLD, NEW = "a" * 40, "b" * 40


@contextmanager
def hub(folder, home, without=""):
    """Only OLD has files. `main` is listed as NEW, and moves there after one download."""
    files = {file.name: file.read_bytes() for file in folder.iterdir() if file.name != without}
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


def test_a_model_comes_from_one_commit_and_then_starts_offline(tiny_folder, tmp_path):
    with hub(tiny_folder, tmp_path) as env:
        assert revision_served(env) == OLD
    assert revision_served(env | {"HF_HUB_OFFLINE": "1"}) == OLD


@pytest.mark.parametrize(
    ("repo", "without", "words"),
    [
        (REPO, "tokenizer.json", "has no tokenizer.json"),
        (REPO, "config.json", "has no config.json"),
        ("no/where", "", "neither a folder nor a model on the hub"),
    ],
)
def test_what_the_hub_lacks_is_named(tiny_folder, tmp_path, repo, without, words):
    with hub(tiny_folder, tmp_path, without) as env:
        assert words in refusal("serve", repo, "--port", 0, env=env)
