"""ai/run, model search, and OpenAI's routes, all under an account."""

import re
import uuid
from typing import Literal

from pydantic import ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from partywall.gateway.bodies import parse_body
from partywall.gateway.desk import Desk
from partywall.gateway.fields import Fields
from partywall.gateway.openai.routes import openai_routes
from partywall.gateway.replies import json_response
from partywall.gateway.workers_ai.envelope import enveloped
from partywall.gateway.workers_ai.run import RunWording
from partywall.runtimes.form import Json
from partywall.runtimes.served import ServedModel

_PREFIX = "/client/v4/accounts/{account}/ai"
_TASK = {"id": "text-generation", "name": "Text Generation"}


def wants_the_envelope(path: str) -> bool:
    return path.startswith("/client/v4/") and not re.match(
        r"/client/v4/accounts/[^/]*/ai/v1/", path
    )


class Search(Fields):
    model_config = ConfigDict(strict=False)  # a query holds only text

    page: int = Field(1, ge=1)
    per_page: int = Field(100, ge=1, le=1000)
    search: str = ""
    task: str = ""
    author: str = ""
    source: Literal["1"] = "1"
    # No model here is either.
    hide_experimental: bool = False
    include_deprecated: bool = False

    def finds(self, name: str) -> bool:
        authors = ["", *name.lower().removeprefix("@").split("/")[:-1]]
        return (
            self.search.lower() in name.lower()
            and self.task.lower() in ("", *map(str.lower, _TASK.values()))
            and self.author.lower() in authors
        )


def _describe(model: ServedModel) -> Json:
    properties = {"context_window": model.runtimes[model.role].context, "function_calling": "true"}
    return {
        "id": str(uuid.uuid5(uuid.NAMESPACE_URL, model.name)),
        "source": 1,
        "name": model.name,
        "description": "",
        "task": _TASK,
        "tags": [],
        "properties": [{"property_id": key, "value": str(v)} for key, v in properties.items()],
    }


def workers_ai_routes(desk: Desk) -> list[Route]:
    async def search(request: Request) -> Response:
        """Search the models that this key may use."""
        tenant, _ = await desk.authenticate(request)
        query = parse_body(dict(request.query_params), Search)
        found = [model for model in desk.catalog.open_to(tenant) if query.finds(model.name)]
        page = found[(query.page - 1) * query.per_page :][: query.per_page]
        counts = {"count": len(page), "total_count": len(found)}
        paging = {"page": query.page, "per_page": query.per_page, **counts}
        return json_response(enveloped(list(map(_describe, page))) | {"result_info": paging})

    return [
        desk.route(f"{_PREFIX}/run/{{model:path}}", RunWording, "Run a model, as on Workers AI."),
        Route(f"{_PREFIX}/models/search", search),
        *openai_routes(desk, f"{_PREFIX}/v1"),
    ]
