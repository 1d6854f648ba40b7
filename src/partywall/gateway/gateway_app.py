"""The API port's ASGI application: every registered API's routes, and the few of our own.

No exception gets past it to the HTTP server, which would log it with its message.
"""

import math
from asyncio import CancelledError
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from partywall.errors import OVER_BUDGET, RequestError
from partywall.gateway.apis.api_adapter import (
    ApiAdapter,
    CatalogEndpoint,
    CompletionEndpoint,
    api_at,
    registered_apis,
)
from partywall.gateway.apis.renderer import new_id
from partywall.gateway.exchange import FACTS, Exchange
from partywall.gateway.openapi import OwnRoute, openapi_routes
from partywall.gateway.outcome import for_caller
from partywall.gateway.pipeline import RequestPipeline
from partywall.gateway.response_writer import json_response

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}}


class GatewayApp:
    """A bare router: the APIs check their own bodies, and each layer would cost every request."""

    def __init__(
        self,
        pipeline: RequestPipeline,
        account: Sequence[OwnRoute] = (),
        pages: Sequence[Route] = (),
    ) -> None:
        """`account` has the routes that tell a customer of itself, and `pages` show the same."""
        self._pipeline = pipeline
        self._starting = pipeline.catalog.served()
        apis = registered_apis()
        own = [OwnRoute("/health", self._health), OwnRoute("/ready", self._ready), *account]
        routes: list[Route] = [self._route(api, one) for api in apis for one in api.endpoints]
        routes += [Route(one.path, one.answer, methods=["GET"]) for one in own]
        self._router = Router([*routes, *pages, *openapi_routes(apis, own)], redirect_slashes=False)
        # The router is slow to find even these, which have no part to match.
        self._posts = {
            one.path: one for one in routes if one.methods == {"POST"} and not one.param_convertors
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # without one, the router words its own 404s
        try:
            if scope["method"] == "POST" and (route := self._post_at(scope["path"])):
                scope["route"] = route
                scope["path_params"] = {}
                await route.app(scope, receive, send)
            else:
                await self._router(scope, receive, send)
        except HTTPException as error:
            message = f"There is no route {scope['method']} {scope['path'][:200]}."
            no_route = RequestError(message, status=error.status_code)
            await error_response(no_route, scope, error.headers or {})(scope, receive, send)
        except Exception as error:
            await error_response(for_caller(error), scope, {})(scope, receive, send)

    def _post_at(self, path: str) -> Route | None:
        """A base URL that ends in a slash often leaves one too many."""
        return self._posts.get(path) or self._posts.get(path.replace("//", "/").removesuffix("/"))

    def _route(self, api: ApiAdapter, endpoint: CompletionEndpoint | CatalogEndpoint) -> Route:
        if isinstance(endpoint, CompletionEndpoint):
            handler = _CompletionHandler(self._pipeline, api, endpoint)
            return Route(endpoint.path, handler, methods=["POST"])

        async def answer(request: Request) -> Response:
            key = api.read_key(request.headers)
            caller = await self._pipeline.tenants.authenticate(key, request.scope)
            caller.require_good_standing()
            cards = self._pipeline.catalog.cards(caller, request.path_params.get("model"))
            return json_response(endpoint.answer(cards, request.query_params))

        return Route(endpoint.path, answer)

    async def _health(self, request: Request) -> Response:
        """Say whether every model has finished starting."""
        # Not one that a reload adds: a gateway that failed this check would be restarted.
        served = (model for model in self._starting if model.deployments)
        self._starting = [model for model in served if model.availability == "starting"]
        if self._starting:
            return json_response({"status": "starting"}, 503)
        return json_response({"status": "ok"})

    async def _ready(self, request: Request) -> Response:
        """Say whether any model is serving."""
        pipeline = self._pipeline
        serving = any(model.availability == "serving" for model in pipeline.catalog.served())
        if serving and not pipeline.recorder.failing and await pipeline.tenants.is_current():
            return json_response({"status": "ok"})
        return json_response({"status": "unavailable"}, 503)


@dataclass(frozen=True)
class _CompletionHandler:
    """Gives a request its id, which its errors carry too."""

    pipeline: RequestPipeline
    api: ApiAdapter
    endpoint: CompletionEndpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        request_id = new_id(self.endpoint.renderer.id_prefix)
        exchange = Exchange(request, send, request_id, self.api.read_key(request.headers))
        exchange.headers.update({"x-request-id": request_id, self.api.id_header: request_id})
        exchange.note(id=request_id)
        try:
            await self.pipeline.handle(self.endpoint, exchange)
        except ClientDisconnect:
            pass
        except (Exception, CancelledError) as error:
            response = error_response(for_caller(error), scope, exchange.headers)
            await response(scope, receive, send)


def error_response(error: RequestError, scope: Scope, headers: Mapping[str, str]) -> Response:
    status, body = api_at(scope["path"]).render_error(error)
    response = json_response(body, status, headers={**headers, **_ERROR_HEADERS.get(status, {})})
    scope.get(FACTS, {})["error"] = error.code
    if error.code == OVER_BUDGET:  # the SDKs would otherwise try a 429 again
        response.headers["x-should-retry"] = "false"
    if error.retry_after is not None:
        response.headers["retry-after"] = str(math.ceil(error.retry_after))
    return response
