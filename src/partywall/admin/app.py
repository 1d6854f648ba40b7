"""The admin port's routes, all behind one credential."""

import asyncio
import base64
import hmac
from collections.abc import Mapping
from contextlib import suppress
from importlib.resources import files
from typing import Any

import jinja2
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from partywall.admin.metrics import Metrics
from partywall.errors import SetupError
from partywall.gateway.recorder import Recorder
from partywall.runtimes.served import ServedModel
from partywall.store.store import Store
from partywall.watch.exposure import describe, exposure_report
from partywall.watch.replay import Replayed
from partywall.watch.reporting import as_html, with_drafts
from partywall.watch.restore import restore
from partywall.watch.watch import Watch

_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'self'; connect-src 'self'; "
    "frame-ancestors 'none'"
)
_MOST_CELLS = 512


class AdminApp:
    def __init__(
        self,
        key: str,
        store: Store,
        models: Mapping[str, ServedModel],
        recorder: Recorder,
        watch: Watch,
    ) -> None:
        self._key, self._store, self._models, self._recorder = key, store, models, recorder
        self._registry = CollectorRegistry()
        self._registry.register(Metrics(models, recorder, watch))
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader("partywall.admin"), autoescape=True
        )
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
        script = files("partywall.admin").joinpath("templates/console.js").read_text()
        return Response(script, media_type="text/javascript")

    async def _state(self, request: Request) -> Response:
        return HTMLResponse(self._templates.get_template("state.html").render(await self._facts()))

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    async def _incident(self, request: Request) -> Response:
        def page() -> str:
            incident = self._store.models.incident(request.path_params["name"])
            return as_html(with_drafts(exposure_report(self._store, incident)))

        return HTMLResponse(await asyncio.to_thread(page))

    async def _act(self, request: Request) -> Response:
        # Another site can make a browser send its password, but not this header.
        if "x-partywall-console" not in request.headers:
            return PlainTextResponse("This needs the header X-Partywall-Console.", 403)
        action, model = (
            request.path_params["action"],
            self._models.get(request.query_params.get("model", "")),
        )
        if model is None or action not in ("quarantine", "restore"):
            return PlainTextResponse("There is no such model or action.", 404)
        if action == "quarantine":
            await asyncio.to_thread(self._store.models.quarantine, model.name, model.role)
            return PlainTextResponse(f"{model.name} is quarantined.")
        if problem := await asyncio.to_thread(restore, self._store, model.name):
            return PlainTextResponse(f"{model.name} stays quarantined: {problem}", 409)
        return PlainTextResponse(f"{model.name} passed its probes, and is restored.")

    async def _facts(self) -> dict[str, Any]:
        snapshot = await asyncio.to_thread(self._store.tenants.snapshot)
        incidents = await asyncio.to_thread(self._store.models.incidents)
        usage: dict[str, dict[str, int]] = {name: {} for name in snapshot.tenants}
        for (tenant, _, what), count in self._recorder.meter.totals.items():
            totals = usage.get(tenant, {})
            totals[what] = totals.get(what, 0) + count
        return {
            "gateway": self._recorder.gateway,
            "models": [model.describe() for model in self._models.values()],
            "usage": usage,
            "maps": self._maps(),
            "incidents": [describe(incident) for incident in reversed(incidents)],
        }

    def _maps(self) -> list[dict[str, Any]]:
        maps = []
        for name, model in self._models.items():
            for role, runtime in model.runtimes.items():
                if isinstance(runtime, Replayed):
                    owners = runtime.engine.loaded.scheduler.pool.tenants_by_page()
                    step = -(-len(owners) // _MOST_CELLS)
                    counts = {
                        owner: owners.count(owner)
                        for owner in sorted(set(owners) - {None}, key=str)
                    }
                    cells = {"cells": owners[::step], "step": step, "counts": counts}
                    maps.append({"name": name, "role": role, "pages": len(owners), **cells})
        return maps
