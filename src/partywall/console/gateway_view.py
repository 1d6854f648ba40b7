"""GatewayView reads one gateway's live state for the console. It can only reload."""

import heapq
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
from partywall.watch.sentinel import Sentinel

_MOST_CELLS = 512
_OWNERS_NAMED = 24
_TENANTS_ON_A_PAGE = 100


@dataclass(frozen=True)
class GatewayView:
    name: str
    pipeline: RequestPipeline
    gate: Gate
    sentinel: Sentinel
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
            model.describe() | gate | {"price": prices.get(model.name, FREE)._asdict()}
            for model in self.models()
        ]

    async def reload(self, by: str) -> Json:
        assert self.reloader is not None
        self.pipeline.recorder.note("admin", action="config reload", gateway=self.name, by=by)
        return {"gateway": self.name} | (await self.reloader.ask()).to_json()

    def page_of_tenants(self, after: str) -> Json:
        """With what each has used since this gateway started."""
        tenants = self.pipeline.tenants.tenants
        self.pipeline.meter.catch_up()
        totals = self.pipeline.meter.totals
        names = heapq.nsmallest(_TENANTS_ON_A_PAGE + 1, (name for name in tenants if name > after))
        shown = names[:_TENANTS_ON_A_PAGE]
        return {
            "count": len(tenants),
            "usage": {name: totals.get(tenants[name].id, {}) for name in shown},
            "is_first": not after,
            "next": shown[-1] if shown != names else None,
        }

    def dead_tasks(self) -> list[Json]:
        return [{"name": name, **asdict(deaths)} for name, deaths in self.tasks.deaths.items()]

    def page_maps(self) -> Iterator[Json]:
        for deployment in self.deployments():
            if deployment.pool is None:
                continue
            owners = deployment.pool.tenants_by_page()
            step = -(-len(owners) // _MOST_CELLS)
            counts = Counter(owner for owner in owners if owner is not None)
            yield {
                "name": deployment.model,
                "role": deployment.role,
                "pages": len(owners),
                "cells": owners[::step],
                "step": step,
                "counts": dict(sorted(counts.most_common(_OWNERS_NAMED))),
            }
