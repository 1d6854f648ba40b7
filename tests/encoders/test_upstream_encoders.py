"""Encoders on the real llama.cpp. A proxy in front of it plants the faults that it lacks."""

import asyncio
import base64
import json
from collections import deque

import numpy as np
import pytest
from aiohttp import web

from harness.models import MINILM, RERANKER, folder_of
from harness.partywall import upstream
from harness.peers import KEYS, llamacpp
from partywall.runtimes.upstream.engines.engine_adapter import RefusalError
from tests.support.clients import eventually
from tests.support.encoders import (
    LONG,
    PASSAGES,
    admit,
    embed,
    rerank,
    reranker_for_llamacpp,
    scores,
    vectors,
    watched,
)
from tests.support.marks import briefly
from tests.support.proxy import proxy

CONTEXT = 64  # which keeps its probes short
EMBEDDINGS = "/v1/embeddings"


@pytest.fixture(scope="module")
def engine():
    with llamacpp("--embeddings", "--threads", 1, model=MINILM) as running:
        yield running


@pytest.fixture(scope="module")
def front(engine):
    """`.fault` can be changed while it runs."""

    def intercept(request, body):
        hook = getattr(front.fault, "before", None)
        return hook(body) if hook and request.path == EMBEDDINGS else None

    def rewrite(document):
        if (hook := getattr(front.fault, "after", None)) and "usage" in document:
            hook(document)

    with proxy(engine, intercept=intercept, rewrite=rewrite) as front:
        front.fault = None
        yield front


@pytest.fixture(scope="module")
def scene(front, tmp_path_factory):
    front.fault = None
    table = upstream("llamacpp", front, task="embed", context=CONTEXT, replay=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ENGINE_KEY", KEYS[0])
        with watched(tmp_path_factory.mktemp("data"), table) as running:
            assert running.runtime.health == "serving", running.runtime.status().cause
            yield running


@pytest.fixture(autouse=True)
def _mended(front, monkeypatch):
    monkeypatch.setenv("ENGINE_KEY", KEYS[0])
    yield
    front.fault = None


def row_of(entry):
    return np.frombuffer(base64.b64decode(entry["embedding"]), np.float32)


def set_row(entry, row):
    entry["embedding"] = base64.b64encode(np.asarray(row, np.float32).tobytes()).decode()


class After:
    def __init__(self, change):
        self.after = change


class SwappedRows:
    def after(self, document):
        for entry, other in zip(document["data"], document["data"][::-1], strict=True):
            entry["swapped"] = other["embedding"]
        for entry in document["data"]:
            entry["embedding"] = entry.pop("swapped")


class SlightResidue:
    """Far less than rounding is allowed, so only statistics can show it."""

    def __init__(self):
        self._earlier = deque([0, 0], maxlen=2)

    def after(self, document):
        for entry in document["data"]:
            row = row_of(entry)
            set_row(entry, row + 1e-3 * sum(self._earlier))
            self._earlier.append(row)


class SharedCache:
    def __init__(self):
        self._seen = {}
        self._latest = None

    def before(self, body):
        self._latest = json.dumps(body["input"])
        return self._answer(self._seen.get(self._latest))

    async def _answer(self, document):
        await asyncio.sleep(0 if document else 0.02)
        return document and web.json_response(document)

    def after(self, document):
        if len(document["data"]) == 1 and document["usage"]["prompt_tokens"] > CONTEXT - 2:
            self._seen[self._latest] = document


class CutsShort:
    def __init__(self, characters, hides_it=False):
        self._characters = characters
        self._hides_it = hides_it

    def before(self, body):
        self._was_cut = any(len(text) > self._characters for text in body["input"])
        body["input"] = [text[: self._characters] for text in body["input"]]

    def after(self, document):
        if self._hides_it and self._was_cut:
            document["usage"]["prompt_tokens"] = CONTEXT


def test_it_serves_the_embedded_engines_vectors_and_is_sent_only_what_we_list(scene, front, search):
    front.seen.clear()
    texts = PASSAGES * 30
    reply = embed(scene, texts, user="ann", dimensions=100, priority=1)
    ours = np.array([one["embedding"] for one in reply.json()["data"]])
    assert np.abs(ours - vectors(search, texts, dimensions=100)).max() < 5e-3
    assert reply.json()["usage"] == embed(search, texts).json()["usage"]
    assert reply.json()["receipt"]["protection"] == "partitioned"
    sent = [call.body for call in front.seen if call.path == EMBEDDINGS]
    assert [len(body["input"]) for body in sent] == [64, 26]
    assert sent[0].keys() == {"model", "input", "encoding_format"}
    assert vectors(scene, [101, 7592, 102]) == pytest.approx(vectors(scene, "hello"))


def test_what_it_cannot_take_is_never_sent_and_is_cut_only_if_asked(scene, front):
    front.seen.clear()
    refusals = {
        "is 64 tokens, but `input[0]` has 1202": embed(scene, LONG),
        "check_embedding_ctx_length": embed(scene, [15339, 1917]),
        "outside the vocabulary": embed(scene, [101, 30522, 102]),
        "pools in only one way": embed(scene, "a", pooling="cls"),
    }
    for words, reply in refusals.items():
        assert words in reply.json()["error"]["message"]
    assert EMBEDDINGS not in [call.path for call in front.seen]
    assert embed(scene, LONG, truncate=True).json()["usage"]["prompt_tokens"] == CONTEXT
    for side, kept in (("right", "one two"), ("left", "three four")):
        cut = vectors(scene, "one two three four", truncate_prompt_tokens=4, truncation_side=side)
        assert cut == pytest.approx(vectors(scene, kept))


@pytest.mark.parametrize(
    "fault",
    [
        After(lambda reply: reply["data"].pop()),
        After(lambda reply: reply["data"][1].update(index=0)),
        After(lambda reply: set_row(reply["data"][0], [0.5] * 383)),
        After(lambda reply: set_row(reply["data"][0], [np.nan] * 384)),
        After(lambda reply: reply["data"][0].update(embedding="a stranger's words")),
        After(lambda reply: reply.update(usage={})),
        CutsShort(50),
    ],
    ids=["count", "order", "size", "not finite", "text", "usage", "cut"],
)
def test_a_reply_that_is_not_whole_is_withheld(scene, front, fault):
    front.fault = fault
    reply = embed(scene, ["a", LONG[:200]])
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "engine_error")


def test_nothing_else_that_it_says_is_passed_on(scene, front):
    front.fault = After(lambda reply: reply["data"][0].update(debug="a stranger's words"))
    assert "stranger" not in embed(scene, "a").raise_for_status().text
    front.fault.before = lambda _: web.json_response({"message": "a stranger's words"}, status=400)
    reply = embed(scene, "a")
    assert (reply.status_code, "stranger" in reply.text) == (400, False)


@pytest.mark.parametrize(
    ("fault", "words"),
    briefly(
        (SwappedRows(), "fails the probe crosstalk"),
        (SlightResidue(), "fails the probe influence"),
        (CutsShort(300), "it answered an input of over the 512 tokens"),
        (SharedCache(), "fails the probe shared-cache"),
        (After(lambda reply: [set_row(one, [1, 0]) for one in reply["data"]]), "nearly the same"),
    ),
)
def test_admission_refuses_an_engine_with_a_fault(front, fault, words):
    front.fault = fault
    with pytest.raises(RefusalError, match=words):
        admit(front, "llamacpp", "embed", CONTEXT)


@pytest.mark.long
def test_admission_refuses_an_engine_that_hides_a_cut(front):
    class OnlyWhatFits(CutsShort):
        def before(self, body):
            self._was_cut = False
            if len(body["input"][0]) < 2000:
                super().before(body)

    front.fault = OnlyWhatFits(250, hides_it=True)
    with pytest.raises(RefusalError, match="Changing the end of the longest input"):
        admit(front, "llamacpp", "embed", CONTEXT)


def test_the_sentinel_clears_it_and_then_finds_swapped_rows(scene, front):
    """It is the last test to use that gateway, which it leaves in quarantine."""
    scene.send_the_sentinel("partition")
    assert eventually(scene.verdicts) == {("crosstalk", "no_leak_found")}
    front.fault = SwappedRows()
    assert eventually(scene.detectors) == ["crosstalk"]
    assert embed(scene, "a").status_code == 503


@pytest.mark.long
def test_hold_lets_out_no_swapped_row_and_a_restore_needs_it_mended(front, tmp_path):
    settings = {"task": "embed", "context": CONTEXT, "tokenizer": str(folder_of(MINILM))}
    with watched(tmp_path, upstream("llamacpp", front, replay="hold", **settings)) as scene:
        front.seen.clear()
        assert embed(scene, [*PASSAGES, LONG], truncate=True).is_success
        assert "/tokenize" not in [call.path for call in front.seen]
        front.fault = SwappedRows()
        assert embed(scene, PASSAGES[:2]).json()["error"]["code"] == "unverified"
        assert eventually(scene.detectors) == ["replay"]
        assert not scene.server.admin.restore_model("m")["restored"]
        front.fault = None
        assert scene.server.admin.restore_model("m")["restored"]


@pytest.mark.long
def test_an_engine_of_another_task_is_refused_with_the_cure(engine, tmp_path):
    with watched(tmp_path, upstream("llamacpp", engine)) as scene:
        assert 'set task to "embed" or "rank"' in scene.runtime.status().cause
    with pytest.raises(RefusalError, match="or with --reranking"):
        admit(engine, "llamacpp", "rank")


@pytest.mark.long
def test_it_ranks_and_is_never_asked_for_a_vector_of_a_reranker(tmp_path):
    with llamacpp("--reranking", model=reranker_for_llamacpp(tmp_path / "model")) as engine:
        with watched(tmp_path, upstream("llamacpp", engine, task="rank")) as scene:
            assert scene.runtime.health == "serving", scene.runtime.status().cause
            found = scores(scene)
            assert 0 < found[0] < found[1] < 1
            assert rerank(scene, [LONG], truncate=True).json()["usage"]["total_tokens"] == 512
        with pytest.raises(RefusalError, match='set task to "rank"'):
            admit(engine, "llamacpp", "embed")
    # As its converter leaves it, the model has lost a layer, and its scores say nothing.
    with (
        llamacpp("--reranking", model=RERANKER) as engine,
        pytest.raises(RefusalError, match="nearly the same result"),
    ):
        admit(engine, "llamacpp", "rank")


@pytest.mark.long
def test_a_batch_that_is_smaller_than_its_context_is_named():
    with (
        llamacpp("--embeddings", "--ubatch-size", 128, model=MINILM) as engine,
        pytest.raises(RefusalError, match="--ubatch-size"),
    ):
        admit(engine, "llamacpp", "embed")
