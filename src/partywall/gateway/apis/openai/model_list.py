"""The answers of /v1/models."""

from collections.abc import Mapping

from partywall.gateway.apis.api_adapter import ModelCard
from partywall.json_values import Json
from partywall.times import timestamp


def list_models(models: list[ModelCard], query: Mapping[str, str]) -> Json:
    return {"object": "list", "data": list(map(_describe, models)), "has_more": False}


def get_model(models: list[ModelCard], query: Mapping[str, str]) -> Json:
    return _describe(models[0])


def _describe(model: ModelCard) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "partywall",
        "max_model_len": model.context or None,
        "task": model.task,
        # Anthropic's SDK calls the same route.
        "type": "model",
        "display_name": model.name,
        "created_at": timestamp(model.created),
        "lifecycle": "active",
        "max_input_tokens": model.context or None,
    }
