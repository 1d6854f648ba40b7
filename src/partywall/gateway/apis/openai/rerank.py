"""The body of a request to /v1/rerank, as Cohere's, Jina's and vLLM's clients send it."""

from collections.abc import Mapping

from partywall.gateway.apis.pooled.pooling_body import CountOrNone, Passages, RankingBody
from partywall.gateway.apis.pooled.pooling_renderer import PoolingRenderer, best_first, input_usage
from partywall.gateway.apis.renderer import receipt_of
from partywall.json_values import Json
from partywall.runtimes.events import Delta, Usage
from partywall.runtimes.job import Generation


class RerankBody(RankingBody):
    model: str
    documents: Passages
    top_n: CountOrNone = 0
    return_documents: bool = False

    synonyms = {"top_k": "top_n"}
    refused = dict.fromkeys(["texts", "contexts", "passages"], "put them in `documents`")

    def model_name(self, path_params: Mapping[str, str]) -> str:
        return self.model

    def generation(self) -> Generation:
        return self.ranking_of(self.documents, "documents")


class RerankRenderer(PoolingRenderer[RerankBody]):
    id_prefix = "rerank-"

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        body = self.body
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": body.documents[index].text}} if body.return_documents else {})
            for index, score in best_first(choices, body.top_n)
        ]
        ranking = {"id": self.id, "model": body.model, "results": results}
        return ranking | {"usage": input_usage(usage)} | receipt_of(usage)
