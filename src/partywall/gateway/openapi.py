"""The OpenAPI document, made from the routes and their bodies, and a page that shows it."""

import re
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

import jinja2
from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from partywall.gateway.desk import CompletionEndpoint
from partywall.gateway.replies import json_response
from partywall.gateway.workers_ai.routes import Search
from partywall.runtimes.form import Json

_KEYLESS = ("/health", "/ready")
_ANY_OBJECT = {"schema": {"type": "object"}}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def _operation(route: Route) -> Json:
    names = re.findall(r"{(\w+)}", route.path_format)
    text = {"type": "string", "minLength": 1}
    parameters = [{"name": n, "in": "path", "required": True, "schema": text} for n in names]
    if route.path.endswith("/search"):
        fields = Search.model_json_schema()["properties"].items()
        parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in fields]
    replies: Json = {"application/json": _ANY_OBJECT}
    error = {"description": "An error that names its cause.", "content": dict(replies)}
    operation: Json = {
        "summary": route.endpoint.__doc__,
        "parameters": parameters,
        "responses": {"200": {"description": "Done.", "content": replies}, "default": error},
        "security": [] if route.path in _KEYLESS else [{"key": []}],
    }
    if isinstance(endpoint := route.endpoint, CompletionEndpoint):
        body = {"schema": {"$ref": f"#/components/schemas/{endpoint.words.body_type.__name__}"}}
        operation["requestBody"] = {"required": True, "content": {"application/json": body}}
        operation["summary"] = endpoint.summary
        replies["text/event-stream"] = {"schema": {"type": "object"}}
    return operation


def describe_api(routes: Sequence[Route]) -> Json:
    completions = (r.endpoint for r in routes if isinstance(r.endpoint, CompletionEndpoint))
    bodies = dict.fromkeys(endpoint.words.body_type for endpoint in completions)
    _, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Partywall", "version": version("partywall")},
        "paths": {
            route.path_format: {"post" if route.methods == {"POST"} else "get": _operation(route)}
            for route in routes
        },
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def openapi_routes(routes: Sequence[Route]) -> list[Route]:
    """They need no key, and name no model and no tenant."""

    @cache
    def document() -> Json:
        return describe_api(routes)

    @cache
    def page() -> str:
        loader = jinja2.PackageLoader("partywall.gateway")
        template = jinja2.Environment(loader=loader, autoescape=True).get_template("openapi.html")
        return template.render(document())

    async def as_json(request: Request) -> Response:
        return json_response(document())

    async def as_page(request: Request) -> Response:
        return HTMLResponse(page(), headers={"content-security-policy": _POLICY})

    return [Route("/openapi.json", as_json), Route("/docs", as_page)]
