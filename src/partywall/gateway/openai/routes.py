"""OpenAI's routes, under any prefix."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from partywall.gateway.desk import Desk
from partywall.gateway.openai.response_wording import ResponseWording
from partywall.gateway.openai.wording import ChatWording, TextWording
from partywall.gateway.replies import json_response
from partywall.runtimes.form import Json
from partywall.runtimes.served import ServedModel


def openai_routes(desk: Desk, prefix: str) -> list[Route]:
    def describe(model: ServedModel) -> Json:
        return {
            "id": model.name,
            "object": "model",
            "created": desk.catalog.created,
            "owned_by": "partywall",
            "max_model_len": model.runtimes[model.role].context or None,
        }

    async def list_models(request: Request) -> Response:
        """List the models that this key may use."""
        tenant, _ = await desk.authenticate(request)
        models = list(map(describe, desk.catalog.open_to(tenant)))
        return json_response({"object": "list", "data": models})

    async def get_model(request: Request) -> Response:
        """Describe one model."""
        tenant, _ = await desk.authenticate(request)
        return json_response(describe(desk.catalog.find(tenant, request.path_params["model"])))

    return [
        desk.route(f"{prefix}/chat/completions", ChatWording, "Continue a chat."),
        desk.route(f"{prefix}/completions", TextWording, "Continue a text."),
        desk.route(f"{prefix}/responses", ResponseWording, "Make a response, and store nothing."),
        Route(f"{prefix}/models", list_models),
        Route(f"{prefix}/models/{{model:path}}", get_model),
    ]
