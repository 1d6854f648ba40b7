"""GatewayView reads one gateway's live state for the console. It changes nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from partywall.gateway.pipeline import RequestPipeline
from partywall.json_values import Json
from partywall.lifecycle.deployment import Deployment
from partywall.lifecycle.served_model import ServedModel
from partywall.supervisor import Supervisor
from partywall.watch.sentinel import Sentinel

_MOST_CELLS = 512


@dataclass(frozen=True)
class GatewayView:
    name: str
    pipeline: RequestPipeline
    sentinel: Sentinel
    tasks: Supervisor

    def models(self) -> list[ServedModel]:
        return list(self.pipeline.catalog.models.values())

    def deployments(self) -> Iterator[Deployment]:
        return (one for model in self.models() for one in model.deployments.values())

    def usage_by_tenant(self) -> defaultdict[str, Counter[str]]:
        """Since it started: requests by how they ended, and tokens by their kind."""
        usage: defaultdict[str, Counter[str]] = defaultdict(Counter)
        meter = self.pipeline.meter
        for counter, label in ((meter.requests, "outcome"), (meter.tokens, "kind")):
            samples = (sample for family in counter.collect() for sample in family.samples)
            for sample in (sample for sample in samples if sample.name.endswith("_total")):
                usage[sample.labels["tenant"]][sample.labels[label]] += int(sample.value)
        return usage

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
                "counts": dict(sorted(counts.items())),
            }
