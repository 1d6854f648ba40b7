"""The admin port's routes, all behind one credential. Every action goes through AdminService."""

import asyncio
import base64
import hmac
from contextlib import suppress
from importlib.resources import files

import jinja2
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from partywall.admin.exposure import when
from partywall.admin.incident_report import as_html
from partywall.admin.service import AdminService
from partywall.console.gateway_view import GatewayView
from partywall.console.metrics import make_registry
from partywall.errors import SetupError
from partywall.json_values import Json

_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'; "
    "frame-ancestors 'none'"
)


class ConsoleApp:
    def __init__(self, key: str, admin: AdminService, view: GatewayView) -> None:
        self._key = key
        self._admin = admin
        self._view = view
        self._registry = make_registry(view)
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("partywall.console"), autoescape=True
        )
        self._templates.filters["when"] = when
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
        if not self._is_admin(Request(scope).headers.get("authorization", "")):
            challenge = {"www-authenticate": 'Basic realm="Partywall"'}
            text = "Give the key in the data folder's admin.key, as a password or a bearer token."
            await PlainTextResponse(text, 401, challenge)(scope, receive, send)
            return
        try:
            await self._router(scope, receive, send)
        except SetupError as error:
            await PlainTextResponse(str(error), 409)(scope, receive, send)

    def _is_admin(self, authorization: str) -> bool:
        scheme, _, given = authorization.encode().partition(b" ")
        if scheme.lower() == b"basic":
            with suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        return hmac.compare_digest(given.strip(), self._key.encode())

    async def _page(self, request: Request) -> Response:
        page = self._templates.get_template("console.html").render(await self._facts())
        return HTMLResponse(page, headers={"content-security-policy": _POLICY})

    async def _script(self, request: Request) -> Response:
        script = files("partywall.console").joinpath("templates/console.js").read_text()
        return Response(script, media_type="text/javascript")

    async def _state(self, request: Request) -> Response:
        return HTMLResponse(self._templates.get_template("state.html").render(await self._facts()))

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    async def _incident(self, request: Request) -> Response:
        def page() -> str:
            return as_html(self._admin.incident_report(request.path_params["name"]))

        return HTMLResponse(await asyncio.to_thread(page))

    async def _act(self, request: Request) -> Response:
        # Another site can make a browser send its password, but not this header.
        if "x-partywall-console" not in request.headers:
            return PlainTextResponse("This needs the header X-Partywall-Console.", 403)
        action = request.path_params["action"]
        name = request.query_params.get("model", "")
        known = any(model.name == name for model in self._view.models())
        if not known or action not in ("quarantine", "restore"):
            return PlainTextResponse("There is no such model or action.", 404)
        if action == "quarantine":
            role = await asyncio.to_thread(self._admin.quarantine_model, name)
            return PlainTextResponse(f"The {role} runtime of {name} is quarantined.")
        if problem := await asyncio.to_thread(self._admin.restore_model, name):
            return PlainTextResponse(f"{name} stays quarantined: {problem}", 409)
        return PlainTextResponse(f"{name} passed its probes, and is restored.")

    async def _facts(self) -> Json:
        tenants = await asyncio.to_thread(self._admin.tenants)
        incidents = await asyncio.to_thread(self._admin.incidents)
        usage = self._view.usage_by_tenant()
        return {
            "gateway": self._view.name,
            "models": [model.describe() for model in self._view.models()],
            "usage": {one["tenant"]: usage[one["tenant"]] for one in tenants},
            "maps": list(self._view.page_maps()),
            "incidents": incidents[::-1],
            "dead_tasks": self._view.dead_tasks(),
        }
