"""EncoderDialect holds what differs between engines when they serve an encoder.

Like an adapter, it only describes its engine. Admission tests what it can of that.
"""

import re
from dataclasses import replace
from typing import ClassVar

from partywall.json_values import Json, at, count, items
from partywall.runtimes.pooling_params import Task
from partywall.runtimes.upstream.engine_client import EngineClient, EngineError
from partywall.runtimes.upstream.engines.engine_adapter import EngineFacts, RefusalError

TO_NAME_THE_TASK = 'if it is to serve an encoder, set task to "embed" or "rank"'

_HITS = re.compile(r"^vllm:prefix_cache_hits_total\{.*\} ([\d.e+]+)$", re.MULTILINE)


class EncoderDialect:
    """The defaults are vLLM's, which takes the same salt as for a completion."""

    to_keep_apart: ClassVar[str] = "start it with --no-enable-prefix-caching"
    to_serve: ClassVar[str] = "check task, and start it with --runner pooling"
    to_take_the_context: ClassVar[str] = "lower context"

    def __init__(self, client: EngineClient) -> None:
        self.client = client

    async def facts_for(self, task: Task, stated: EngineFacts) -> EngineFacts:
        """Raises RefusalError. No engine lets such a request choose its rank or its slot."""
        limits = filter(None, [stated.advertised, stated.longest_prompt])
        context = min(limits, default=None)
        return replace(
            stated, advertised=context, pool=context, ranks=1, slots=None, warnings_if_unguarded=()
        )

    async def serves_an_encoder(self, model: str) -> bool:
        """That may be why it has failed the admission of a model that generates."""
        bodies: dict[str, Json] = {
            "/v1/rerank": {"model": model, "query": "Hello", "documents": ["Hello"]},
            "/v1/embeddings": {"model": model, "input": "Hello"},
        }
        for route, body in bodies.items():
            reply = await self.client.optional_json(route, body)
            if at(reply, "results") or at(reply, "data"):
                return True
        return False

    async def tokenize(self, model: str, text: str) -> list[int]:
        """With its special tokens."""
        tokens = at(await self.client.json("/tokenize", self._to_tokenize(model, text)), "tokens")
        if not isinstance(tokens, list) or None in map(count, tokens):
            raise EngineError("/tokenize gave no tokens")
        return tokens

    async def cache_hits(self) -> float | None:
        """So far, and for all of its callers. None if it does not say."""
        try:
            hits = _HITS.findall(await self.client.text("/metrics"))
        except EngineError:
            return None
        return sum(map(float, hits)) if hits else None

    def _to_tokenize(self, model: str, text: str) -> Json:
        return {"model": model, "prompt": text}


class SglangEncoderDialect(EncoderDialect):
    """These routes drop the salt. With its cache on, BERT even reuses another input's rows."""

    to_keep_apart = "start it with --disable-radix-cache --chunked-prefill-size -1"
    to_serve = "check task, and start it with --is-embedding"

    async def facts_for(self, task: Task, stated: EngineFacts) -> EngineFacts:
        settings = await self.client.optional_json("/server_info")
        if at(settings, "disable_radix_cache") is not True:
            raise RefusalError(f"its cache ignores the salt of an encoder; {self.to_keep_apart}")
        if count(at(settings, "chunked_prefill_size")):
            raise RefusalError(f"it may read an input in two pieces; {self.to_keep_apart}")
        model = await self.client.optional_json("/model_info")
        ranks = any("Classification" in str(name) for name in items(at(model, "architectures")))
        if at(model, "is_generation") is not False or ranks != (task == "rank"):
            raise RefusalError(f"its model cannot {task}; {self.to_serve}")
        return await super().facts_for(task, stated)

    async def serves_an_encoder(self, model: str) -> bool:
        return at(await self.client.optional_json("/model_info"), "is_generation") is False

    async def cache_hits(self) -> float | None:
        return None


class LlamaCppEncoderDialect(EncoderDialect):
    """It has no salt, so it is admitted only if it reuses nothing."""

    to_keep_apart = "upgrade it to a build that reuses no prompt for an embedding"
    to_serve = "check task, and start it with --embeddings, or with --reranking"
    to_take_the_context = "give it a --ubatch-size and a --batch-size of that, or lower context"

    async def facts_for(self, task: Task, stated: EngineFacts) -> EngineFacts:
        # A reranker also answers for a vector, with whatever lies in memory after its one number.
        body = {"query": "Hello", "documents": ["Hello"]}
        if task == "embed" and await self.client.optional_json("/v1/rerank", body):
            raise RefusalError('it was started with --reranking; set task to "rank"')
        return await super().facts_for(task, stated)

    async def cache_hits(self) -> float | None:
        return None

    def _to_tokenize(self, model: str, text: str) -> Json:
        return {"content": text, "add_special": True}


def dialect_of(runtime: str, client: EngineClient) -> EncoderDialect:
    dialects = {"sglang": SglangEncoderDialect, "llamacpp": LlamaCppEncoderDialect}
    return dialects.get(runtime, EncoderDialect)(client)
