"""The ASGI application."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from partywall.errors import RequestError
from partywall.gateway.catalog import Catalog
from partywall.gateway.directory import Directory
from partywall.gateway.openai.routes import openai_routes
from partywall.gateway.openai.wording import error_body
from partywall.gateway.recorder import Recorder
from partywall.gateway.replies import for_caller, json_response

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def make_app(directory: Directory, catalog: Catalog, recorder: Recorder) -> ASGIApp:
    """A bare router: bodies are checked by hand anyway, and each layer costs every request."""

    async def health(request: Request) -> Response:
        if any(model.state == "starting" for model in catalog.models.values()):
            return json_response({"status": "starting"}, 503)
        return json_response({"status": "ok"})

    async def ready(request: Request) -> Response:
        serving = any(model.state == "serving" for model in catalog.models.values())
        if serving and not recorder.failing and await directory.is_current():
            return json_response({"status": "ok"})
        return json_response({"status": "unavailable"}, 503)

    routes = [
        *openai_routes(directory, catalog, recorder),
        Route("/health", health),
        Route("/ready", ready),
    ]
    return _AnswerErrors(Router(routes, redirect_slashes=False))


def _error_response(error: RequestError) -> Response:
    response = json_response(error_body(error), error.status)
    response.headers.update(_ERROR_HEADERS.get(error.status, {}))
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
            response = _error_response(RequestError(message, status=error.status_code))
            response.headers.update(error.headers or {})
            await response(scope, receive, send)
        except Exception as error:
            response = _error_response(for_caller(error))
            response.headers.update({"x-request-id": scope["id"]} if "id" in scope else {})
            await response(scope, receive, send)
