"""ConsolePages gives each view of the console its URL. They only read: forms go to the admin API.

All are at one depth, with what they are about in the query. So their links work under any prefix,
and no name can lead to another route.
"""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from partywall.admin.apart import ProcessesApart
from partywall.admin.operations import OPERATIONS
from partywall.admin.over_http import response_for, status_and_code_of
from partywall.admin.service import AdminService
from partywall.console import page_facts
from partywall.console.credentials import AdminRole
from partywall.console.gateway_view import GatewayView
from partywall.console.page_facts import ROWS_ON_A_PAGE, Visit
from partywall.console.status_reader import StatusReader
from partywall.errors import RequestError, SetupError, UnavailableError
from partywall.json_values import Json
from partywall.lifecycle import descriptions
from partywall.times import timestamp
from partywall.web.rendering import PageRenderer


class _Page(NamedTuple):
    template: str
    read: Callable[[Visit], Json] = lambda visit: {}
    needs_the_store: bool = False


_PAGES = {
    "/": _Page("overview.html", page_facts.overview),
    "/models": _Page("models.html"),
    "/model": _Page("model.html", page_facts.model),
    "/tenants": _Page("tenants.html", page_facts.tenants, needs_the_store=True),
    "/tenant": _Page("tenant.html", page_facts.tenant, needs_the_store=True),
    "/incidents": _Page("incidents.html", page_facts.incidents, needs_the_store=True),
    "/incident": _Page("incident.html", page_facts.incident, needs_the_store=True),
    "/ledger": _Page("ledger.html", page_facts.ledger, needs_the_store=True),
    "/credentials": _Page("credentials.html", page_facts.credentials, needs_the_store=True),
    # These two are parts of pages.
    "/summary": _Page("summary.html"),
    "/state": _Page("state.html"),
}


class ConsolePages:
    def __init__(
        self, admin: AdminService, apart: ProcessesApart, view: GatewayView, status: StatusReader
    ) -> None:
        self._admin = admin
        self._apart = apart
        self._view = view
        self._status = status
        self._threads = ThreadPoolExecutor(4)  # its own, so that it holds up none of the gateway's
        self._renderer = PageRenderer("partywall.console")
        self._renderer.templates.filters |= {
            "timestamp": timestamp,
            "drain": descriptions.drain_of,
            "engine": descriptions.engine_of,
            "retirement": descriptions.retirement_of,
            "succession": descriptions.succession_of,
        }

    def routes(self) -> list[Route]:
        return [
            *(Route(path, partial(self._show, page), name=path) for path, page in _PAGES.items()),
            Route("/exposure", self._exposure),
            Route("/incidents/{name}", self._report),
        ]

    def refusal(self, request: Request, error: RequestError | SetupError) -> Response:
        """For whoever may not be signed in, so it says nothing of the gateway."""
        status = error.status if isinstance(error, RequestError) else status_and_code_of(error)[0]
        is_unchecked = not request.scope.get("user")
        facts = {"root": "../" * (request.scope["path"].count("/") - 1), "error": str(error)}
        if is_unchecked:
            return self._renderer.page("sign_in.html", facts | {"code": status}, status)
        return self._renderer.page("refusal.html", facts, status)

    async def _show(self, page: _Page, request: Request) -> Response:
        status = await self._status.read()
        facts = self._about_the_caller(request) | {"status": status}
        facts |= self._live_facts(page, request)

        def render() -> Response:
            try:
                if page.needs_the_store and not status.has_its_store:
                    raise UnavailableError("this page needs the store, which does not answer")
                found = page.read(Visit(self._admin, status, request.query_params))
            except SetupError as error:
                said = facts | {"error": str(error)}
                return self._renderer.page("refusal.html", said, status_and_code_of(error)[0])
            return self._renderer.page(page.template, facts | found)

        return await asyncio.get_running_loop().run_in_executor(self._threads, render)

    def _about_the_caller(self, request: Request) -> Json:
        may_act = request.user.role is AdminRole.ADMIN
        return {"operator": request.user, "may_act": may_act, "query": dict(request.query_params)}

    def _live_facts(self, page: _Page, request: Request) -> Json:
        """What belongs to the event loop."""
        view = self._view
        facts = {
            "gateway": view.name,
            "can_reload": view.reloader is not None,
            "tenant_count": len(view.pipeline.tenants.tenants),
        }
        if page.template == "overview.html":
            facts["last_hour"] = view.last_hour()
        elif page.template in ("model.html", "state.html"):
            facts["maps"] = list(view.page_maps(request.query_params.get("name")))
        return facts

    async def _exposure(self, request: Request) -> Response:
        """The slow part of an incident's page."""
        query = request.query_params
        fields: Json = {name: query.get(name, "") for name in ("id", "search", "cursor")}
        facts = self._about_the_caller(request)
        try:
            fields["limit"] = ROWS_ON_A_PAGE
            answer = await self._apart.run(self._admin, OPERATIONS["show_exposure"], fields)
        except SetupError as error:
            said = facts | {"error": str(error)}
            return self._renderer.page("exposure.html", said, status_and_code_of(error)[0])
        with answer.file as file:
            file.seek(0)
            return self._renderer.page("exposure.html", facts | {"report": json.load(file)})

    async def _report(self, request: Request) -> Response:
        fields = {"id": request.path_params["name"], "format": "html"}
        await asyncio.to_thread(self._admin.incident, fields["id"])  # a process is slow to say no
        return response_for(
            await self._apart.run(self._admin, OPERATIONS["report_incident"], fields)
        )
