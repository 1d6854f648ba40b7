"""RemoteEncoder is the only path by which an input, a tenant's or a probe's, reaches an engine.

So what admission tests is what tenants get.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from partywall.isolation.domain import Domain
from partywall.runtimes.job import Generation
from partywall.runtimes.lengths import MOST_MISCOUNT
from partywall.runtimes.pooling_limits import Row
from partywall.runtimes.pooling_params import PoolingParams
from partywall.runtimes.upstream.encoders.encoder_dialects import EncoderDialect
from partywall.runtimes.upstream.encoders.encoder_planner import (
    EncoderFindings,
    EncoderPlanner,
    LocalTokenizer,
    PlannedInput,
    Tokenize,
)
from partywall.runtimes.upstream.encoders.encoder_replies import (
    EmbeddingsReply,
    EncodedBatch,
    RerankReply,
)
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.engine_instance import EngineInstance

# A job has one batch in the engine's queue at a time, so that others' get in between.
BATCH_INPUTS = 64
_BATCH_TOKENS = 8192
_NEARLY_ONE = 0.02


@dataclass(frozen=True)
class EncoderLink:
    """An engine's routes for an encoder, before anything is known of its model."""

    instance: EngineInstance
    dialect: EncoderDialect
    tokenizer: LocalTokenizer | None

    def tokenize_for(self, tenant: str) -> Tokenize:
        if self.tokenizer:
            return partial(self.tokenizer.tokenize, tenant)
        return partial(self.dialect.tokenize, self.instance.model)

    async def send(
        self, domain: Domain, query: str | None, texts: Sequence[str | list[int]]
    ) -> EncodedBatch:
        """Raises EngineError."""
        adapter = self.instance.adapter
        post = adapter.client.slow_json
        body = {"model": self.instance.model, **adapter.partition(domain)}
        if query is None:
            body |= {"input": texts, "encoding_format": "base64"}
            return (await post("/v1/embeddings", body, EmbeddingsReply)).batch(len(texts))
        body |= {"query": query, "documents": texts, "return_documents": False}
        return (await post("/v1/rerank", body, RerankReply)).batch(len(texts))


@dataclass(frozen=True)
class RemoteEncoder:
    link: EncoderLink
    findings: EncoderFindings
    context: int
    vocabulary: int | None

    async def plan(self, tenant: str, generation: Generation) -> list[PlannedInput]:
        """Raises RequestError or EngineError."""
        tokenize = self.link.tokenize_for(tenant)
        planner = EncoderPlanner(generation, self.findings, self.context, self.vocabulary, tokenize)
        return await planner.plan()

    async def run(
        self,
        domain: Domain,
        inputs: Sequence[PlannedInput],
        params: PoolingParams,
        at_once: int = BATCH_INPUTS,
    ) -> EncodedBatch:
        """The results as the caller gets them. Raises EngineError."""
        rows: list[Row] = []
        tokens = 0
        for batch in _batches(inputs, at_once):
            done = await self.link.send(domain, batch[0].query, [one.text for one in batch])
            if done.tokens < sum(one.tokens - MOST_MISCOUNT for one in batch if one.is_counted):
                raise EngineError("it read fewer tokens than it was sent")
            if any(len(row) != self.findings.dimensions for row in done.rows):
                raise EngineError("its vectors have changed their size")
            rows += (self._finished(row, params) for row in done.rows)
            tokens += min(done.tokens, len(batch) * self.context)
        return EncodedBatch(rows, tokens)

    def _finished(self, row: Row, params: PoolingParams) -> Row:
        if params.task == "rank":
            if self.findings.gives_logits:
                return np.exp(-np.logaddexp(0, -row.astype(np.float64))).astype(np.float32)
            if not 0 <= row[0] <= 1:
                raise EngineError("a score in its reply is not from 0 to 1")
        elif params.dimensions and params.dimensions < len(row):
            is_normalized = abs(np.linalg.norm(row) - 1) < _NEARLY_ONE
            row = row[: params.dimensions]
            if is_normalized and (length := np.linalg.norm(row)):
                return (row / length).astype(np.float32)
        return row


def _batches(inputs: Sequence[PlannedInput], at_once: int) -> Iterator[list[PlannedInput]]:
    batch: list[PlannedInput] = []
    size = 0
    for one in inputs:
        is_full = len(batch) == at_once or size + one.tokens > _BATCH_TOKENS
        if batch and (is_full or one.query != batch[0].query):
            yield batch
            batch = []
            size = 0
        batch.append(one)
        size += one.tokens
    yield batch
