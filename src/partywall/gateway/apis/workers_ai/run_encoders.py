"""ai/run for a model that embeds or ranks: the bodies, and their results."""

from typing import Any

from partywall.gateway.apis.pooled.pooling_body import (
    CountOrNone,
    Inputs,
    Passages,
    RankingBody,
    VectorsBody,
)
from partywall.gateway.apis.pooled.pooling_renderer import (
    PoolingRenderer,
    best_first,
    input_usage,
    vector_of,
)
from partywall.gateway.apis.renderer import SomeBody, receipt_of
from partywall.gateway.apis.workers_ai.ai_run import RunRenderer
from partywall.gateway.apis.workers_ai.envelope import enveloped
from partywall.json_values import Json
from partywall.runtimes.events import Delta, Usage
from partywall.runtimes.job import Generation

_NO_QUEUE = {"requests": "there is no queue for batches; send each request by itself"}
_IT_EMBEDS = "this model makes embeddings; send `text`"
_IT_RANKS = "this model ranks documents; send `query` and `contexts`"


class RunEmbeddingBody(VectorsBody):
    text: Inputs

    synonyms = {"documents": "text"}
    refused = {
        **_NO_QUEUE,
        **dict.fromkeys(["prompt", "messages", "query", "queries", "contexts"], _IT_EMBEDS),
    }

    def generation(self) -> Generation:
        return self.embedding_of(self.text, "text")


class RunRankingBody(RankingBody):
    contexts: Passages
    top_k: CountOrNone = 0

    synonyms = {"top_n": "top_k"}
    refused = {**_NO_QUEUE, **dict.fromkeys(["prompt", "messages", "text", "documents"], _IT_RANKS)}

    def generation(self) -> Generation:
        return self.ranking_of(self.contexts, "contexts")


class _EnvelopedRenderer(PoolingRenderer[SomeBody]):
    id_prefix = RunRenderer.id_prefix

    def in_the_envelope(self, result: Json, usage: Usage) -> Json:
        # The SDK hands on only the result, so the receipt is in both places.
        result = result | {"usage": input_usage(usage)} | receipt_of(usage)
        return enveloped(result) | receipt_of(usage)

    @staticmethod
    def as_sent(saved: Any) -> Any:
        return RunRenderer.as_sent(saved)


class RunEmbeddingRenderer(_EnvelopedRenderer[RunEmbeddingBody]):
    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        data = list(map(vector_of, choices))
        pooling = {"pooling": self.body.pooling} if self.body.pooling else {}
        result = {"shape": [len(data), len(data[0])], "data": data, **pooling}
        return self.in_the_envelope(result, usage)


class RunRankingRenderer(_EnvelopedRenderer[RunRankingBody]):
    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        ranking = best_first(choices, self.body.top_k)
        response = [{"id": index, "score": score} for index, score in ranking]
        return self.in_the_envelope({"response": response}, usage)
