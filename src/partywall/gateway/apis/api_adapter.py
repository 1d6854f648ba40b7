"""ApiAdapter is all that the gateway knows of an API: its endpoints, and how it words an error."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pkgutil import resolve_name
from typing import Any

from partywall.errors import RequestError, SetupError
from partywall.gateway.apis.fields import Fields
from partywall.gateway.apis.renderer import ResponseRenderer
from partywall.gateway.apis.request_body import RequestBody
from partywall.json_values import Json
from partywall.registry import APIS
from partywall.runtimes.pooling_params import Task


@dataclass(frozen=True)
class CompletionEndpoint:
    """A POST that becomes a job."""

    path: str
    summary: str
    body: type[RequestBody]
    renderer: type[ResponseRenderer[Any]]
    # Its receipts give this as `api`. With none, `verify` knows its requests by their fields.
    name: str = ""
    # For a path that names its model: other forms, each with a test of whether a model has it.
    variants: Sequence[tuple[Callable[["ModelCard"], bool], "CompletionEndpoint"]] = ()
    example: Json | None = field(default=None, compare=False)  # a body, for /docs


@dataclass(frozen=True)
class ModelCard:
    """What a tenant may know of a model."""

    name: str
    context: int  # 0: not known yet
    created: int
    task: Task = "generate"
    run_shape: str | None = None  # as in partywall.toml


@dataclass(frozen=True)
class CatalogEndpoint:
    """A GET about the models that the caller may use. With {model} in its path, only that one."""

    path: str
    summary: str
    answer: Callable[[list[ModelCard], Mapping[str, str]], Json]  # is also given the query
    query: type[Fields] | None = None  # for the OpenAPI document


def bearer_token(headers: Mapping[str, str]) -> str | None:
    scheme, _, key = headers.get("authorization", "").strip().partition(" ")
    return key.strip() if scheme.lower() == "bearer" else None


def api_key(headers: Mapping[str, str]) -> str | None:
    """Anthropic's clients and Azure's have headers of their own, and call routes of other APIs."""
    return bearer_token(headers) or headers.get("x-api-key") or headers.get("api-key")


@dataclass(frozen=True)
class ApiAdapter:
    """In a path, {account} must be the caller's tenant, and {model} names the model."""

    endpoints: Sequence[CompletionEndpoint | CatalogEndpoint]
    # Matches the start of the paths whose errors it words, known routes or not. The longest wins.
    paths: str
    render_error: Callable[[RequestError], tuple[int, Json]]  # with the HTTP status
    read_key: Callable[[Mapping[str, str]], str | None] = api_key
    id_header: str = "x-request-id"  # where its SDK looks


@cache
def registered_apis() -> list[ApiAdapter]:
    return list(map(resolve_name, APIS))


def api_at(path: str) -> ApiAdapter:
    def matched(api: ApiAdapter) -> int:
        found = re.match(api.paths, path)
        return found.end() if found else -1

    return max(registered_apis(), key=matched)


def completion_endpoints() -> list[CompletionEndpoint]:
    endpoints = (endpoint for api in registered_apis() for endpoint in api.endpoints)
    posts = [endpoint for endpoint in endpoints if isinstance(endpoint, CompletionEndpoint)]
    return [*posts, *(variant for one in posts for _, variant in one.variants)]


def endpoint_for(request: Json, receipt: Json) -> CompletionEndpoint:
    """Of a saved exchange: the one that its receipt names, or whose required fields it best has."""
    named = [one for one in completion_endpoints() if one.name == receipt.get("api", "")]
    if not named:
        raise SetupError("the receipt is from an API that this Partywall lacks; use a later one")

    def fit(endpoint: CompletionEndpoint) -> int:
        required = {name for name, one in endpoint.body.model_fields.items() if one.is_required()}
        return len(required) if required <= request.keys() else -1

    return max(named, key=fit)
