"""The admin port's routes, each behind a role. All that they change goes through AdminService."""

import hmac
import logging

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Match, Route, Router
from starlette.types import Receive, Scope, Send

from partywall.admin.apart import ProcessesApart
from partywall.admin.operations.operation import PREFIX
from partywall.admin.service import AdminService
from partywall.console.admin_api import AdminApi, error_response_for
from partywall.console.admin_openapi import admin_document
from partywall.console.console_pages import ConsolePages
from partywall.console.credentials import Operator, Operators, role_needed
from partywall.console.gateway_view import GatewayView
from partywall.console.metrics import MetricsPage
from partywall.console.sessions import Sessions
from partywall.console.short_routes import short_route
from partywall.console.status_reader import StatusReader
from partywall.errors import RequestError, SetupError, describe_without_content
from partywall.gateway.exchange import FACTS
from partywall.gateway.openapi import routes_that_show
from partywall.web.rendering import assets_at

_HEADER = "x-partywall-console"
_IN_JSON = ("/admin/", "/sign-in", "/sign-out")
_log = logging.getLogger(__name__)


class ConsoleApp:
    def __init__(
        self, operators: Operators, admin: AdminService, view: GatewayView, status: StatusReader
    ) -> None:
        self._operators = operators
        self._sessions = Sessions(operators, view.pipeline.tenants, admin)
        self._metrics_page = MetricsPage(view)
        apart = ProcessesApart(at_once=2)
        api = AdminApi(admin, apart, lambda: view.pipeline.tenants.is_current(within=0))
        self._pages = ConsolePages(admin, apart, view, status)
        # These alone need no credential.
        self._open_routes = [
            assets_at("/assets"),
            Route("/sign-in", self._sessions.sign_in, methods=["POST"]),
            Route("/sign-out", self._sessions.sign_out, methods=["POST"]),
        ]
        self._router = Router(
            [
                *self._open_routes,
                *self._pages.routes(),
                Route("/metrics", self._metrics),
                *api.routes(),
                *routes_that_show(admin_document),
                Route(f"{PREFIX}/openapi.json", lambda _: JSONResponse(admin_document())),
                short_route(admin, view),
            ],
            redirect_slashes=False,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """No exception gets past it to the HTTP server, which would log it with its message."""
        scope["app"] = self  # without one, the router words its own 404s
        request = Request(scope)
        try:
            is_open = any(route.matches(scope)[0] is Match.FULL for route in self._open_routes)
            scope["user"] = None if is_open else await self._admit(request)
            _refuse_a_forgery(request)
            await self._router(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await self._refusal(request, error)(scope, receive, send)

    async def _admit(self, request: Request) -> Operator:
        operator = await self._operators.identify(request.headers.get("authorization", ""))
        if (operator := operator or await self._sessions.operator_in(request)) is None:
            text = (
                "Sign in; or give a credential, or the data folder's admin.key, as a password or "
                "bearer token."
            )
            raise RequestError(text, status=401, code="invalid_credential")
        request.scope.get(FACTS, {})["by"] = operator.name
        if operator.role < (needed := role_needed(request.method, request.scope["path"])):
            text = (
                f"This needs the role {needed.name.lower()}, as {needed.key_file} has, and was "
                f"given {operator.name}, whose role is {operator.role.name.lower()}."
            )
            raise RequestError(text, status=403, code="wrong_role")
        return operator

    async def _metrics(self, request: Request) -> Response:
        return Response(await self._metrics_page.render(), media_type=CONTENT_TYPE_LATEST)

    def _refusal(self, request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if isinstance(error, HTTPException):
            message = f"There is no route {request.method} {path[:200]}."
            error = RequestError(message, status=error.status_code, code="no_such_route")
        elif not isinstance(error, RequestError | SetupError):
            _log.error("an admin request failed: %s", describe_without_content(error))
            message = "It failed; see the gateway's log."
            error = RequestError(message, status=503, code="internal_error")
        is_from_a_page = _HEADER in request.headers or "html" in request.headers.get("accept", "")
        if path.startswith(_IN_JSON):
            response = error_response_for(error)
        elif is_from_a_page and request.method == "GET":
            response = self._pages.refusal(request, error)
        else:
            response = PlainTextResponse(str(error), getattr(error, "status", 409))
        if response.status_code == 401:
            # Asked for a password, a browser would put a prompt of its own over the sign-in.
            scheme = "Bearer" if is_from_a_page else "Basic"
            response.headers["www-authenticate"] = f'{scheme} realm="Partywall"'
        return response


def _refuse_a_forgery(request: Request) -> None:
    """Another site can make a browser send its password or its cookie, but not this header."""
    if request.method in ("GET", "HEAD"):
        return
    operator: Operator | None = request.user
    given = request.headers.get(_HEADER)
    session = operator and operator.session
    is_by_token = operator and not (operator.is_by_password or session)
    if given is None and not (is_by_token and request.scope["path"].startswith(PREFIX)):
        text = "This needs the header X-Partywall-Console."
        raise RequestError(text, status=403, code="missing_header")
    if session and not hmac.compare_digest(str(given).encode(), session.proof.encode()):
        text = "This browser has lost its proof of the sign-in. Sign out, and in again."
        raise RequestError(text, status=403, code="missing_header")
