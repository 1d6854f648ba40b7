"""The query and the answer of models/search."""

import uuid
from collections.abc import Mapping
from typing import Literal

from pydantic import ConfigDict, Field

from partywall.gateway.apis.api_adapter import ModelCard
from partywall.gateway.apis.fields import Fields
from partywall.gateway.apis.validation import parse_body
from partywall.gateway.apis.workers_ai.envelope import enveloped
from partywall.json_values import Json

_TASKS = {
    "generate": {"id": "text-generation", "name": "Text Generation"},
    "embed": {"id": "text-embeddings", "name": "Text Embeddings"},
    "rank": {"id": "text-classification", "name": "Text Classification"},  # as Workers AI has it
}


class Search(Fields):
    model_config = ConfigDict(strict=False, extra="forbid")  # a query holds only text

    page: int = Field(1, ge=1)
    per_page: int = Field(100, ge=1, le=1000)
    search: str = ""
    task: str = ""
    author: str = ""
    source: Literal["1"] = "1"
    # No model here is either.
    hide_experimental: bool = False
    include_deprecated: bool = False

    def finds(self, model: ModelCard) -> bool:
        name = model.name
        authors = ["", *name.lower().removeprefix("@").split("/")[:-1]]
        return (
            self.search.lower() in name.lower()
            and self.task.lower() in ("", *map(str.lower, _TASKS[model.task].values()))
            and self.author.lower() in authors
        )


def _describe(model: ModelCard) -> Json:
    properties = {"context_window": model.context, "function_calling": "true"}
    if model.task != "generate":
        properties = {"max_input_tokens": model.context}
    return {
        "id": str(uuid.uuid5(uuid.NAMESPACE_URL, model.name)),
        "source": 1,
        "name": model.name,
        "description": "",
        "task": _TASKS[model.task],
        "tags": [],
        "properties": [{"property_id": key, "value": str(v)} for key, v in properties.items()],
    }


def search_models(models: list[ModelCard], query: Mapping[str, str]) -> Json:
    search = parse_body(dict(query), Search)
    found = [model for model in models if search.finds(model)]
    page = found[(search.page - 1) * search.per_page :][: search.per_page]
    counts = {"count": len(page), "total_count": len(found)}
    paging = {"page": search.page, "per_page": search.per_page, **counts}
    return enveloped(list(map(_describe, page))) | {"result_info": paging}
