"""The admin port's routes, each behind a role's key. All but a reload go through AdminService."""

import asyncio
from collections.abc import Mapping
from importlib.resources import files

import jinja2
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import (
    HTMLResponse,
    JSONResponse,
    PlainTextResponse,
    Response,
    StreamingResponse,
)
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from partywall.admin.exposure import when
from partywall.admin.restore import describe_restore
from partywall.admin.service import AdminService
from partywall.console.credentials import AdminRole, role_in, role_needed
from partywall.console.gateway_view import GatewayView
from partywall.console.metrics import MetricsPage
from partywall.errors import SetupError
from partywall.json_values import Json
from partywall.lifecycle import descriptions

_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'; "
    "frame-ancestors 'none'"
)


class ConsoleApp:
    def __init__(
        self, keys: Mapping[AdminRole, str], admin: AdminService, view: GatewayView
    ) -> None:
        self._keys = keys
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
                Route("/{action}", self._act, methods=["POST"]),
            ]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        role = role_in(Request(scope).headers.get("authorization", ""), self._keys)
        if role is None:
            challenge = {"www-authenticate": 'Basic realm="Partywall"'}
            text = "Give the key in the data folder's admin.key, as a password or a bearer token."
            await PlainTextResponse(text, 401, challenge)(scope, receive, send)
            return
        if role < (needed := role_needed(scope["method"], scope["path"])):
            text = f"This needs the key in {needed.key_file}, and was given {role.key_file}."
            await PlainTextResponse(text, 403)(scope, receive, send)
            return
        try:
            await self._router(scope, receive, send)
        except SetupError as error:
            await PlainTextResponse(str(error), 409)(scope, receive, send)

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
        page = await asyncio.to_thread(self._admin.incident_page, request.path_params["name"])
        return StreamingResponse(page, media_type="text/html")

    async def _act(self, request: Request) -> Response:
        # Another site can make a browser send its password, but not this header.
        if "x-partywall-console" not in request.headers:
            return PlainTextResponse("This needs the header X-Partywall-Console.", 403)
        action = request.path_params["action"]
        if action == "reload" and self._view.reloader:
            reloaded = {"gateway": self._view.name} | (await self._view.reloader.ask()).to_json()
            return JSONResponse(reloaded, 409 if reloaded["cause"] else 200)
        name = request.query_params.get("model", "")
        known = any(model.name == name for model in self._view.models())
        if not known or action not in ("quarantine", "restore"):
            return PlainTextResponse("There is no such model or action.", 404)
        if action == "quarantine":
            role = await asyncio.to_thread(self._admin.quarantine_model, name)
            return PlainTextResponse(f"The {role} runtime of {name} is quarantined.")
        result = await asyncio.to_thread(self._admin.restore_model, name)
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
