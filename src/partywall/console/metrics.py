"""Prometheus metrics: the meter's counters, and the gateway's state as it is at each scrape."""

import asyncio
from collections.abc import Collection, Iterator, Mapping, Sequence

from prometheus_client import disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from partywall.console.gateway_view import GatewayView

_DEPLOYMENT = ["model", "role"]


class MetricsPage:
    def __init__(self, view: GatewayView) -> None:
        # They would double the series that each tenant has.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._view = view
        self._meter = view.pipeline.meter
        self._state = _State(view)

    async def render(self) -> bytes:
        self._meter.catch_up()
        # The state belongs to the event loop. The counters have locks, and grow with the tenants.
        pieces = [generate_latest(self._state)]
        models = {"", *(model.name for model in self._view.models())}
        tenants = self._view.pipeline.tenants.tenants
        wanted = {"model": models, "gen_ai_request_model": models, "tenant": tenants}
        pieces.append(
            await asyncio.to_thread(generate_latest, _Current(self._meter.metrics, wanted))
        )
        return b"".join(pieces)


class _Current(Collector):
    """Leaves out the series of models and tenants that have been removed."""

    def __init__(self, metrics: Sequence[Collector], wanted: Mapping[str, Collection[str]]) -> None:
        self._metrics = metrics
        self._wanted = wanted  # by a label's name

    def collect(self) -> Iterator[Metric]:
        for family in (family for metric in self._metrics for family in metric.collect()):
            family.samples = [one for one in family.samples if self._is_wanted(one.labels)]
            yield family

    def _is_wanted(self, labels: Mapping[str, str]) -> bool:
        return all(labels[name] in kept for name, kept in self._wanted.items() if name in labels)


class _State(Collector):
    def __init__(self, view: GatewayView) -> None:
        self._view = view

    def collect(self) -> Iterator[Metric]:
        yield self._states()
        yield self._protection()
        yield self._in_flight()
        yield from self._replicas()
        yield from self._reloads()
        yield from self._replays()
        yield self._pages()
        yield self._sentinel()
        yield self._task_deaths()
        failing = self._view.pipeline.recorder.failing
        yield GaugeMetricFamily("partywall_ledger_failing", "1 if so", failing)
        closed = bool(self._view.gate.closed_by)
        yield GaugeMetricFamily("partywall_gateway_closed", "1 if so, for an incident", closed)

    def _states(self) -> Metric:
        labels = [*_DEPLOYMENT, "state"]
        states = GaugeMetricFamily("partywall_state", "1 for the state", labels=labels)
        for model in self._view.models():
            for role in model.deployments:
                states.add_metric([model.name, role, model.availability_of(role)], 1)
        return states

    def _protection(self) -> Metric:
        labels = [*_DEPLOYMENT, "protection"]
        levels = GaugeMetricFamily("partywall_protection", "1 for the level", labels=labels)
        for one in self._view.deployments():
            levels.add_metric([one.model, one.role, one.runtime.status().protection], 1)
        return levels

    def _in_flight(self) -> Metric:
        jobs = GaugeMetricFamily("partywall_in_flight", "Queued or running", labels=["model"])
        for model in self._view.models():
            jobs.add_metric([model.name], self._view.pipeline.meter.in_flight[model.name])
        return jobs

    def _replicas(self) -> list[Metric]:
        labels = [*_DEPLOYMENT, "replica"]
        name = "partywall_replica"
        states = GaugeMetricFamily(f"{name}_state", "1 for the state", labels=[*labels, "state"])
        up = GaugeMetricFamily(f"{name}_up", "1 if it can serve", labels=labels)
        draining = GaugeMetricFamily(f"{name}_draining", "1 if so", labels=labels)
        under_way = GaugeMetricFamily(f"{name}_under_way", "Tenants' requests", labels=labels)
        for one in self._view.deployments():
            for replica in one.runtime.status().replicas:
                place = [one.model, one.role, replica.url]
                states.add_metric([*place, replica.state], 1)
                up.add_metric(place, replica.state == "serving")
                draining.add_metric(place, replica.draining)
                under_way.add_metric(place, replica.under_way)
        return [states, up, draining, under_way]

    def _reloads(self) -> list[Metric]:
        if (reloader := self._view.reloader) is None:
            return []
        reloads = CounterMetricFamily("partywall_reloads", "Reloads", labels=["outcome"])
        for outcome, count in reloader.outcomes.items():
            reloads.add_metric([outcome], count)
        refused = bool(reloader.latest and reloader.latest.cause)
        return [
            reloads,
            GaugeMetricFamily("partywall_reload_refused", "1 if the last was", refused),
        ]

    def _replays(self) -> list[Metric]:
        checks = self._view.pipeline.checks
        labels = [*_DEPLOYMENT, "outcome"]
        replays = CounterMetricFamily("partywall_replays", "Replays", labels=labels)
        share = GaugeMetricFamily("partywall_replay_share", "Share replayed", labels=_DEPLOYMENT)
        for one in (one for one in self._view.deployments() if one.verifier):
            share.add_metric([one.model, one.role], checks.share_checked(one))
            for result, count in checks.results[one].items():
                replays.add_metric([one.model, one.role, result], count)
        return [replays, share]

    def _pages(self) -> Metric:
        pages = GaugeMetricFamily("partywall_pages", "Cache pages", labels=[*_DEPLOYMENT, "state"])
        for one in self._view.deployments():
            if one.pool is not None:
                free = one.pool.memory.free_pages
                pages.add_metric([one.model, one.role, "free"], free)
                pages.add_metric([one.model, one.role, "owned"], len(one.pool.memory.owners) - free)
        return pages

    def _sentinel(self) -> Metric:
        probed = GaugeMetricFamily(
            "partywall_sentinel_timestamp_seconds",
            "When its latest probe ended",
            labels=[*_DEPLOYMENT, "replica"],
        )
        for (deployment, replica), time in self._view.sentinel.last_result.items():
            if not deployment.is_retired:  # its successor may have the same labels
                probed.add_metric([deployment.model, deployment.role, replica or ""], time)
        return probed

    def _task_deaths(self) -> Metric:
        about = "Background tasks that died, and were started again"
        deaths = CounterMetricFamily("partywall_task_deaths", about, labels=["task"])
        for task in self._view.dead_tasks():
            deaths.add_metric([task["name"]], task["count"])
        return deaths
