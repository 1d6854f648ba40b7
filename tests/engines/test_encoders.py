"""Real encoders on SGLang and vLLM, through a gateway, against the embedded engine's results."""

from types import SimpleNamespace

import numpy as np
import pytest

from harness.models import MINILM, RERANKER
from harness.partywall import gateway
from harness.peers import sglang, vllm
from partywall.runtimes.upstream.encoders.encoder_dialects import (
    EncoderDialect,
    SglangEncoderDialect,
)
from partywall.runtimes.upstream.engines.engine_adapter import RefusalError
from tests.support.clients import eventually
from tests.support.encoders import LONG, PASSAGES, admit, embed, logits_of, rerank, scores, vectors
from tests.support.proxy import proxy
from tests.support.published import incidents, listed
from tests.support.real_engines import serving

pytestmark = [pytest.mark.engines, pytest.mark.long]

SGLANG = ["--is-embedding", "--mem-fraction-static", 0.5]
UNCACHED = ["--disable-radix-cache", "--chunked-prefill-size", -1]


def start(name, model):
    if name == "vllm":
        return vllm(model=model, dtype="float32")
    return sglang(*SGLANG, *UNCACHED, model=model, dtype="float32")


@pytest.fixture(scope="module")
def exact():
    with gateway({"embed": {"source": MINILM}, "rank": {"source": RERANKER}}) as server:
        place = {"origin": server.origin, "keys": server.keys}
        yield {task: SimpleNamespace(model=task, **place) for task in ("embed", "rank")}


def test_it_embeds(name, exact):
    with start(name, MINILM) as engine:
        with serving(name, engine, task="embed", replay="hold") as server:
            texts = PASSAGES * 30
            # SGLang takes BERT's first token, whatever the checkpoint says.
            expected = vectors(exact["embed"], texts, pooling="cls" if name == "sglang" else None)
            assert np.abs(vectors(server, texts) - expected).max() < 2e-3
            ids = [[101, 7592, 102], [101, 2088, 102]]
            assert np.abs(vectors(server, ids) - vectors(server, ["hello", "world"])).max() < 1e-5
            assert embed(server, LONG).json()["error"]["code"] == "context_length_exceeded"
            cut = embed(server, LONG, truncate=True).json()["usage"]["prompt_tokens"]
            assert cut == listed(server)["context"] == {"vllm": 256, "sglang": 506}[name]
            assert incidents(server) == []
        table = {"runtime": name, "urls": [engine.origin], "api_key_env": "ENGINE_KEY"}
        with gateway({"m": table}) as server:
            eventually(lambda: 'set task to "embed"' in str(listed(server)["cause"]))


def test_it_ranks(name, exact):
    with start(name, RERANKER) as engine, serving(name, engine, task="rank", replay=1) as server:
        documents = [*PASSAGES, LONG]
        ours, theirs = (
            logits_of(scores(one, documents, truncate_prompt_tokens=300))
            for one in (exact["rank"], server)
        )
        assert np.abs(ours - theirs).max() < 0.05
        assert rerank(server).json()["usage"] == rerank(exact["rank"]).json()["usage"]
        assert rerank(server, [LONG]).json()["error"]["code"] == "context_length_exceeded"
        assert rerank(server, [LONG], query=LONG, truncate=True).is_success


def test_sglangs_cache_changes_a_vector_and_is_refused_on_either_count(monkeypatch):
    with sglang(*SGLANG, model=MINILM, dtype="float32") as engine:
        first, second = (vectors(engine, "hello world", cache_salt=salt) for salt in "ab")
        assert np.linalg.norm(first - second) > 0.1
        with pytest.raises(RefusalError, match="its cache ignores the salt"):
            admit(engine, "sglang", "embed")
        monkeypatch.setattr(SglangEncoderDialect, "facts_for", EncoderDialect.facts_for)
        with pytest.raises(RefusalError, match="fails the probe crosstalk"):
            admit(engine, "sglang", "embed")


def test_vllm_keeps_a_decoders_embeddings_apart_only_if_the_salt_reaches_it():
    def drop_the_salt(request, body):
        (body or {}).pop("cache_salt", None)

    with vllm("--runner", "pooling", "--max-model-len", 384, dtype="float32") as engine:
        assert admit(engine, "vllm", "embed").encoder.dimensions == 576
        with (
            proxy(engine, intercept=drop_the_salt) as careless,
            pytest.raises(RefusalError, match="one domain hits another's cache"),
        ):
            admit(careless, "vllm", "embed")
