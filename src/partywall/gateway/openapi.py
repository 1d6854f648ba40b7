"""The OpenAPI document, made from the APIs' own endpoints and bodies, and Swagger UI to show it.

These routes need no key, so they name no model and no tenant. The page loads nothing from outside.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, compile_path
from starlette.staticfiles import StaticFiles

from partywall import sse
from partywall.gateway.apis import examples
from partywall.gateway.apis.api_adapter import (
    ApiAdapter,
    CatalogEndpoint,
    CompletionEndpoint,
    completion_endpoints,
)
from partywall.gateway.response_writer import json_response
from partywall.json_values import Json

_ANY_OBJECT = {"schema": {"type": "object"}}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; base-uri 'none'; "
    "img-src data:; connect-src 'self'; frame-ancestors 'none'"
)
_DESCRIPTION = (
    "To try a route, press Authorize and give your key. Your own model and account are then put in "
    "place of the names that start with YOUR_. [Your account](account) shows what you have used."
    "\n\n`null` means the default. A field that is not listed is refused if it would change the "
    "reply. Otherwise it is passed over, and named in the header Partywall-Ignored."
)
# By how a path starts. The first that fits is its heading.
_TAGS = [
    ("Your account", ("/v1/account", "/.well-known")),
    ("Workers AI", ("/client/",)),
    ("The server", ("/health", "/ready")),
    ("Models", ("/",)),
]
# By path: the package that has the file, its folder there, and its name.
_FILES = {
    "/docs": ("partywall.gateway", "static", "docs.html"),
    "/docs/start.js": ("partywall.gateway", "static", "start.js"),
    "/docs/docs.css": ("partywall.gateway", "static", "docs.css"),
    "/docs/swagger-ui.js": ("swagger_ui", "static", "swagger-ui-bundle.js"),
    "/docs/swagger-ui.css": ("swagger_ui", "static", "swagger-ui.css"),
}


@dataclass(frozen=True)
class OwnRoute:
    """A GET that belongs to no API."""

    path: str
    answer: Callable[[Request], Awaitable[Response]]
    summary: str | None = None  # None: the answer's docstring
    query: type[BaseModel] | None = None  # None: it needs no key either
    other_types: Sequence[str] = ()  # than JSON


def openapi_routes(apis: Sequence[ApiAdapter], own: Sequence[OwnRoute]) -> list[Route]:
    return routes_that_show(cache(lambda: _describe(apis, own)))


def routes_that_show(document: Callable[[], Json]) -> list[Route]:
    async def as_json(request: Request) -> Response:
        # Relative, so that it holds under any prefix that a proxy adds.
        return json_response(document() | {"servers": [{"url": "."}]})

    files = [Route(path, _static_file(*place)) for path, place in _FILES.items()]
    return [Route("/openapi.json", as_json), *files]


def _static_file(package: str, folder: str, name: str) -> Callable[[Request], Awaitable[Response]]:
    files = StaticFiles(packages=[(package, folder)])

    async def answer(request: Request) -> Response:
        response = await files.get_response(name, request.scope)
        response.headers["content-security-policy"] = _POLICY
        return response

    return answer


def _describe(apis: Sequence[ApiAdapter], own: Sequence[OwnRoute]) -> Json:
    endpoints = [endpoint for api in apis for endpoint in api.endpoints]
    bodies = dict.fromkeys(one.body for one in completion_endpoints())
    _, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    paths = {compile_path(one.path)[1]: _describe_endpoint(one) for one in endpoints}
    for route in own:
        summary = route.summary or route.answer.__doc__ or ""
        operation = _operation(summary, _parameters(route.path, route.query), *route.other_types)
        paths[route.path] = {"get": operation if route.query else operation | {"security": []}}
    for path, methods in paths.items():
        for operation in methods.values():
            operation["tags"] = [next(tag for tag, starts in _TAGS if path.startswith(starts))]
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Partywall",
            "version": version("partywall"),
            "description": _DESCRIPTION,
        },
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _parameters(path: str, query: type[BaseModel] | None) -> list[Json]:
    text = {"type": "string", "minLength": 1}
    names = compile_path(path)[2]
    fields = query.model_json_schema()["properties"] if query else {}
    return [
        *({"name": n, "in": "path", "required": True, "schema": text} | _example(n) for n in names),
        *({"name": n, "in": "query", "schema": one} for n, one in fields.items() if n not in names),
    ]


def _example(parameter: str) -> Json:
    example = examples.PATH_PARAMETERS.get(parameter)
    return {"example": example} if example else {}


def _describe_endpoint(endpoint: CompletionEndpoint | CatalogEndpoint) -> Json:
    if isinstance(endpoint, CatalogEndpoint):
        return {"get": _operation(endpoint.summary, _parameters(endpoint.path, endpoint.query))}
    parameters = _parameters(endpoint.path, None)
    forms = [endpoint, *(variant for _, variant in endpoint.variants)]
    schemas = [{"$ref": f"#/components/schemas/{form.body.__name__}"} for form in forms]
    body: Json = {"schema": {"anyOf": schemas} if endpoint.variants else schemas[0]}
    body |= {"example": endpoint.example} if endpoint.example else {}
    operation = _operation(endpoint.summary, parameters, sse.CONTENT_TYPE)
    operation["requestBody"] = {"required": True, "content": {"application/json": body}}
    return {"post": operation}


def _operation(summary: str, parameters: Sequence[Json], *other_types: str) -> Json:
    replies = dict.fromkeys(["application/json", *other_types], _ANY_OBJECT)
    errors = {"application/json": _ANY_OBJECT}
    return {
        "summary": summary,
        "parameters": parameters,
        "responses": {
            "200": {"description": "Done.", "content": replies},
            "default": {"description": "An error that names its cause.", "content": errors},
        },
        "security": [{"key": []}],
    }
