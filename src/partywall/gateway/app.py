"""The ASGI application."""

import math

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from partywall.errors import RequestError
from partywall.gateway.desk import Desk
from partywall.gateway.openai.routes import openai_routes
from partywall.gateway.openapi import openapi_routes
from partywall.gateway.replies import for_caller, json_response
from partywall.gateway.wording import error_body
from partywall.gateway.workers_ai.envelope import failure_envelope
from partywall.gateway.workers_ai.routes import wants_the_envelope, workers_ai_routes

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}}


def make_app(desk: Desk) -> ASGIApp:
    """A bare router: bodies are checked by hand anyway, and each layer costs every request."""
    models = desk.catalog.models

    async def health(request: Request) -> Response:
        """Say whether every model has finished starting."""
        if any(model.state == "starting" for model in models.values()):
            return json_response({"status": "starting"}, 503)
        return json_response({"status": "ok"})

    async def ready(request: Request) -> Response:
        """Say whether any model is serving."""
        serving = any(model.state == "serving" for model in models.values())
        if serving and not desk.recorder.failing and await desk.directory.is_current():
            return json_response({"status": "ok"})
        return json_response({"status": "unavailable"}, 503)

    routes = [
        *openai_routes(desk, "/v1"),
        *workers_ai_routes(desk),
        Route("/health", health),
        Route("/ready", ready),
    ]
    return _AnswerErrors(Router([*routes, *openapi_routes(routes)], redirect_slashes=False))


def _error_response(error: RequestError, scope: Scope) -> Response:
    enveloped = wants_the_envelope(scope["path"])
    status, body = failure_envelope(error) if enveloped else (error.status, error_body(error))
    response = json_response(body, status)
    response.headers.update(_ERROR_HEADERS.get(status, {}))
    if error.retry_after is not None:
        response.headers["retry-after"] = str(math.ceil(error.retry_after))
    if "id" in scope:
        response.headers["x-request-id"] = scope["id"]
    return response


class _AnswerErrors:
    """Nothing gets past this to the server, which would log it with its message."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # without one, the router words its own 404s
        try:
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except HTTPException as error:
            message = f"There is no route {scope['method']} {scope['path'][:200]}."
            response = _error_response(RequestError(message, status=error.status_code), scope)
            response.headers.update(error.headers or {})
            await response(scope, receive, send)
        except Exception as error:
            await _error_response(for_caller(error), scope)(scope, receive, send)
