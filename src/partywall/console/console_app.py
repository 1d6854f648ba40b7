"""The admin port's routes, each behind a role. All that they change goes through AdminService."""

import asyncio
import logging
from importlib.resources import files

import jinja2
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from partywall.admin.apart import ProcessesApart
from partywall.admin.operations import OPERATIONS
from partywall.admin.operations.operation import PREFIX
from partywall.admin.over_http import response_for
from partywall.admin.restore import describe_restore
from partywall.admin.service import Actor, AdminService
from partywall.console.admin_api import AdminApi, error_response_for
from partywall.console.admin_openapi import admin_document
from partywall.console.credentials import Operator, Operators, role_needed
from partywall.console.gateway_view import GatewayView
from partywall.console.metrics import MetricsPage
from partywall.errors import RequestError, SetupError, describe_without_content
from partywall.gateway.exchange import FACTS
from partywall.gateway.openapi import routes_that_show
from partywall.json_values import Json
from partywall.lifecycle import descriptions
from partywall.times import when

_log = logging.getLogger(__name__)
_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'; "
    "frame-ancestors 'none'"
)


class ConsoleApp:
    def __init__(self, operators: Operators, admin: AdminService, view: GatewayView) -> None:
        self._operators = operators
        self._apart = ProcessesApart(at_once=2)
        api = AdminApi(admin, self._apart, lambda: view.pipeline.tenants.is_current(within=0))
        self._admin = admin
        self._view = view
        self._metrics_page = MetricsPage(view)
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("partywall.console"), autoescape=True
        )
        self._templates.filters |= {
            "when": when,
            "drain": descriptions.drain_of,
            "retirement": descriptions.retirement_of,
            "succession": descriptions.succession_of,
        }
        self._router = Router(
            [
                Route("/", self._page),
                Route("/console.js", self._script),
                Route("/state", self._state),
                Route("/metrics", self._metrics),
                Route("/incidents/{name}", self._incident),
                *api.routes(),
                *routes_that_show(admin_document),
                Route(f"{PREFIX}/openapi.json", lambda _: JSONResponse(admin_document())),
                Route("/{action}", self._act, methods=["POST"]),
            ],
            redirect_slashes=False,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """No exception gets past it to the HTTP server, which would log it with its message."""
        scope["app"] = self  # without one, the router words its own 404s
        try:
            scope["user"] = await self._admit(Request(scope))
            await self._router(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await _refusal(scope, error)(scope, receive, send)

    async def _admit(self, request: Request) -> Operator:
        operator = await self._operators.identify(request.headers.get("authorization", ""))
        if operator is None:
            text = (
                "Give a credential, or the data folder's admin.key, as a password or bearer token."
            )
            raise RequestError(text, status=401, code="invalid_credential")
        request.scope.get(FACTS, {})["by"] = operator.name
        path = request.scope["path"]
        if operator.role < (needed := role_needed(request.method, path)):
            text = (
                f"This needs the role {needed.name.lower()}, as {needed.key_file} has, and was "
                f"given {operator.name}, whose role is {operator.role.name.lower()}."
            )
            raise RequestError(text, status=403, code="wrong_role")
        # Another site can make a browser send its password, but not this header.
        could_be_forged = operator.is_by_password or not path.startswith(PREFIX)
        is_a_change = request.method not in ("GET", "HEAD")
        if is_a_change and could_be_forged and "x-partywall-console" not in request.headers:
            text = "This needs the header X-Partywall-Console."
            raise RequestError(text, status=403, code="missing_header")
        return operator

    async def _page(self, request: Request) -> Response:
        page = self._templates.get_template("console.html").render(await self._facts(request))
        return HTMLResponse(page, headers={"content-security-policy": _POLICY})

    async def _script(self, request: Request) -> Response:
        script = files("partywall.console").joinpath("templates/console.js").read_text()
        return Response(script, media_type="text/javascript")

    async def _state(self, request: Request) -> Response:
        facts = await self._facts(request)
        return HTMLResponse(self._templates.get_template("state.html").render(facts))

    async def _metrics(self, request: Request) -> Response:
        return Response(await self._metrics_page.render(), media_type=CONTENT_TYPE_LATEST)

    async def _incident(self, request: Request) -> Response:
        fields = {"id": request.path_params["name"], "format": "html"}
        await asyncio.to_thread(self._admin.incident, fields["id"])  # a process is slow to say no
        return response_for(
            await self._apart.run(self._admin, OPERATIONS["report_incident"], fields)
        )

    async def _act(self, request: Request) -> Response:
        admin = self._admin.acting_as(Actor(request.user.name))
        action = request.path_params["action"]
        if action == "reload" and self._view.reloader:
            reloaded = await self._view.reload(request.user.name)
            return JSONResponse(reloaded, 409 if reloaded["cause"] else 200)
        name = request.query_params.get("model", "")
        known = any(model.name == name for model in self._view.models())
        if not known or action not in ("quarantine", "restore"):
            return PlainTextResponse("There is no such model or action.", 404)
        if action == "quarantine":
            role = await asyncio.to_thread(admin.quarantine_model, name)
            return PlainTextResponse(f"The {role} runtime of {name} is quarantined.")
        result = await asyncio.to_thread(admin.restore_model, name)
        return PlainTextResponse(describe_restore(result), 200 if result["restored"] else 409)

    async def _facts(self, request: Request) -> Json:
        incidents = await asyncio.to_thread(self._admin.incidents)
        elsewhere = await asyncio.to_thread(self._admin.models_beside, self._view.name)
        models = self._view.describe_models()
        load = descriptions.FleetLoad([*models, *elsewhere])
        return {
            "gateway": self._view.name,
            "closed_by": self._view.gate.closed_by,
            "reloader": self._view.reloader,
            "models": list(map(load.added_to, models)),
            "tenants": self._view.page_of_tenants(request.query_params.get("after", "")),
            "maps": list(self._view.page_maps()),
            "incidents": incidents[::-1],
            "dead_tasks": self._view.dead_tasks(),
        }


def _refusal(scope: Scope, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"There is no route {scope['method']} {scope['path'][:200]}."
        error = RequestError(message, status=error.status_code, code="no_such_route")
    elif not isinstance(error, RequestError | SetupError):
        _log.error("an admin request failed: %s", describe_without_content(error))
        error = RequestError("It failed; see the gateway's log.", status=503, code="internal_error")
    if scope["path"].startswith("/admin/"):
        response = error_response_for(error)
    else:
        response = PlainTextResponse(str(error), getattr(error, "status", 409))
    if response.status_code == 401:
        response.headers["www-authenticate"] = 'Basic realm="Partywall"'
    return response
