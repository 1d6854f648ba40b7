"""GatewayView reads one gateway's live state for the console. It can only reload."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from partywall.gateway.gate import Gate
from partywall.gateway.pipeline import RequestPipeline
from partywall.json_values import Json
from partywall.lifecycle.deployment import Deployment
from partywall.lifecycle.reloader import Reloader
from partywall.lifecycle.served_model import ServedModel
from partywall.money import FREE
from partywall.supervisor import Supervisor
from partywall.watch.probe_tally import ProbeTally
from partywall.watch.sentinel import Sentinel

_MOST_CELLS = 512
_OWNERS_NAMED = 8  # each has a colour


@dataclass(frozen=True)
class GatewayView:
    name: str
    pipeline: RequestPipeline
    gate: Gate
    sentinel: Sentinel
    probes: ProbeTally
    tasks: Supervisor
    reloader: Reloader | None

    def models(self) -> list[ServedModel]:
        """With those that have been removed, until they have drained."""
        return [model for model in self.pipeline.catalog.models.values() if model.running()]

    def deployments(self) -> Iterator[Deployment]:
        return (one for model in self.models() for one in model.deployments.values())

    def describe_models(self) -> list[Json]:
        """A closed gate stops them all."""
        closed_by = self.gate.closed_by
        gate = {"closed_by": closed_by} | ({"state": "quarantined"} if closed_by else {})
        prices = self.pipeline.catalog.prices
        return [
            self._with_its_checks(model) | gate | {"price": prices.get(model.name, FREE)._asdict()}
            for model in self.models()
        ]

    def _with_its_checks(self, model: ServedModel) -> Json:
        described = model.describe()
        for role, deployment in model.deployments.items():
            described["roles"][role]["checks"] = {
                "replay": deployment.replay if deployment.verifier else 0,
                "replays": dict(self.pipeline.checks.results.get(deployment, {})),
                "probes": self.probes.of(deployment),
                "blind_spots": self.sentinel.blind_spots(deployment),
            }
        return described

    async def reload(self, by: str) -> Json:
        assert self.reloader is not None
        self.pipeline.recorder.note("admin", action="config reload", gateway=self.name, by=by)
        return {"gateway": self.name} | (await self.reloader.ask()).to_json()

    def last_hour(self) -> Json:
        self.pipeline.meter.catch_up()
        return self.pipeline.meter.recent.describe()

    def dead_tasks(self) -> list[Json]:
        return [{"name": name, **asdict(deaths)} for name, deaths in self.tasks.deaths.items()]

    def page_maps(self, model: str | None = None) -> Iterator[Json]:
        """An owner is a tenant's name, or empty for the shared prompts."""
        for deployment in self.deployments():
            if deployment.pool is None or model not in (None, deployment.model):
                continue
            owners = deployment.pool.tenants_by_page()
            step = -(-len(owners) // _MOST_CELLS)
            counts = Counter(owner for owner in owners if owner is not None)
            named = dict(sorted(counts.most_common(_OWNERS_NAMED)))
            groups = (owners[start : start + step] for start in range(0, len(owners), step))
            yield {
                "name": deployment.model,
                "role": deployment.role,
                "pages": len(owners),
                "free": len(owners) - counts.total(),
                "cells": [next((one for one in some if one is not None), None) for some in groups],
                "step": step,
                "counts": named,
                "others": counts.total() - sum(named.values()),
            }
