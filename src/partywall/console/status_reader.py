"""StatusReader joins this gateway's live state with what the store says of the others.

It is what an operator has in an outage, so it never fails for the store, nor waits long for it.
"""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain

from partywall.admin.service import AdminService
from partywall.console.gateway_view import GatewayView
from partywall.console.problems import (
    Problem,
    problems_of_a_model,
    problems_of_the_gateway,
    store_problem,
)
from partywall.errors import SetupError
from partywall.json_values import Json
from partywall.lifecycle.descriptions import FleetLoad
from partywall.patience import patience

_SECONDS_FOR_THE_STORE = 8


@dataclass(frozen=True)
class FleetStatus:
    problems: list[Problem]  # the worst first
    models: dict[str, Json]  # as `model list` has them
    gateways: list[str]
    open_incidents: list[Json]
    has_its_store: bool

    @property
    def faults(self) -> list[Problem]:
        return [one for one in self.problems if one.level == "problem"]


class StatusReader:
    def __init__(
        self, view: GatewayView, admin: AdminService, can_write: Callable[[], bool]
    ) -> None:
        """`can_write` tells of a full disk even while no request is being recorded."""
        self._view = view
        self._admin = admin
        self._can_write = can_write
        self._thread = ThreadPoolExecutor(1)

    async def describe(self) -> Json:
        """As `partywall status --json` shows it."""
        status = await self.read()
        return {
            "gateway": self._view.name,
            "ok": not status.faults,
            "problems": [one._asdict() for one in status.problems],
            "last_hour": self._view.last_hour(),
        }

    async def read(self) -> FleetStatus:
        stored = await self._from_the_store()
        reports, incidents = stored or ({}, [])
        others = {name: models for name, models in reports.items() if name != self._view.name}
        reports = {self._view.name: self._view.describe_models(), **dict(sorted(others.items()))}
        problems = list(self._problems(reports, incidents))
        if stored is None:
            problems.insert(0, store_problem("does not answer"))
        elif self._view.pipeline.recorder.failing or not self._can_write():
            problems.insert(0, store_problem("takes no writes"))
        load = FleetLoad(chain(*reports.values()))
        models: dict[str, Json] = {}
        for gateway, described in reports.items():
            for model in described:
                merged = models.setdefault(model["name"], load.added_to(model) | {"gateways": {}})
                merged["gateways"][gateway] = model["state"]
        problems.sort(key=lambda one: (one.level != "problem", one.kind == "unguarded"))
        return FleetStatus(problems, models, list(reports), incidents, stored is not None)

    def _problems(self, reports: dict[str, list[Json]], incidents: list[Json]) -> Iterator[Problem]:
        yield from problems_of_the_gateway(self._view)
        seen: set[Problem] = set()
        for gateway, models in reports.items():
            for one in chain(*(problems_of_a_model(model, incidents) for model in models)):
                if one not in seen:
                    seen.add(one)
                    place = "" if gateway == self._view.name else f"On {gateway}: "
                    yield one._replace(text=place + one.text)
        told = {one.incident for one in seen}.union(self._view.gate.closed_by)
        for incident in (one for one in incidents if one["id"] not in told):
            text = f"Incident {incident['id']} is open, on {incident['model']}."
            cure = "See who was exposed. To close it, restore the model on a gateway that has it."
            yield Problem("problem", "incident_open", text, cure, incident=incident["id"])

    async def _from_the_store(self) -> tuple[dict[str, list[Json]], list[Json]] | None:
        def read() -> tuple[dict[str, list[Json]], list[Json]]:
            incidents = [one for one in self._admin.incidents() if one["state"] == "open"]
            return self._admin.gateways(), incidents

        if not await self._view.pipeline.tenants.is_current():
            return None
        try:
            async with patience(_SECONDS_FOR_THE_STORE):
                return await asyncio.get_running_loop().run_in_executor(self._thread, read)
        except (SetupError, TimeoutError):
            return None
