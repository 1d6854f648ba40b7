"""ApiAdapter is all that the gateway knows of an API: its endpoints, and how it words an error."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import Any

from partywall.errors import RequestError
from partywall.gateway.apis.fields import Body, Fields
from partywall.gateway.apis.renderer import ResponseRenderer
from partywall.json_values import Json
from partywall.registry import APIS


@dataclass(frozen=True)
class CompletionEndpoint:
    """A POST that becomes a job."""

    path: str
    summary: str
    body: type[Body]
    renderer: type[ResponseRenderer[Any]]


@dataclass(frozen=True)
class ModelCard:
    """What a tenant may know of a model."""

    name: str
    context: int  # 0: not known yet
    created: int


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


@dataclass(frozen=True)
class ApiAdapter:
    """In a path, {account} must be the caller's tenant, and {model} names the model."""

    endpoints: Sequence[CompletionEndpoint | CatalogEndpoint]
    # Matches the start of the paths whose errors it words, known routes or not. The longest wins.
    paths: str
    render_error: Callable[[RequestError], tuple[int, Json]]  # with the HTTP status
    read_key: Callable[[Mapping[str, str]], str | None] = bearer_token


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
    return [endpoint for endpoint in endpoints if isinstance(endpoint, CompletionEndpoint)]


def endpoint_for(request: Json) -> CompletionEndpoint:
    """A saved request names no route. It is taken for the one whose required fields it best has."""

    def fit(endpoint: CompletionEndpoint) -> int:
        required = {name for name, one in endpoint.body.model_fields.items() if one.is_required()}
        return len(required) if required <= request.keys() else -1

    return max(completion_endpoints(), key=fit)
