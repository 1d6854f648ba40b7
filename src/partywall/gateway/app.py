"""The ASGI application."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from partywall.errors import RequestError
from partywall.gateway.catalog import Catalog
from partywall.gateway.directory import Directory
from partywall.gateway.openai.routes import openai_routes
from partywall.gateway.openai.wording import error_body
from partywall.gateway.replies import for_caller, json_response

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def make_app(directory: Directory, catalog: Catalog) -> FastAPI:
    app = FastAPI(
        title="Partywall",
        openapi_url=None,
        redirect_slashes=False,
        # Its exporters would send out exception messages, which can quote a prompt.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(_AnswerErrors)
    app.include_router(openai_routes(directory, catalog))

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        message = f"There is no route {request.method} {request.scope['path'][:200]}."
        response = _error_response(RequestError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if any(model.runtime.state == "starting" for model in catalog.models.values()):
            return json_response({"status": "starting"}, 503)
        return json_response({"status": "ok"})

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> Response:
        serving = any(model.runtime.state == "serving" for model in catalog.models.values())
        if serving and await directory.is_current():
            return json_response({"status": "ok"})
        return json_response({"status": "unavailable"}, 503)

    return app


def _error_response(error: RequestError) -> Response:
    response = json_response(error_body(error), error.status)
    response.headers.update(_ERROR_HEADERS.get(error.status, {}))
    return response


class _AnswerErrors:
    """Nothing gets past this to the server, which would log it with its message."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await _error_response(for_caller(error))(scope, receive, send)
