"""Prometheus metrics, read from the server's own state at each scrape."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from partywall.gateway.recorder import Recorder
from partywall.runtimes.served import ServedModel
from partywall.watch.replay import Replayed
from partywall.watch.watch import Watch


class Metrics(Collector):
    def __init__(self, models: Mapping[str, ServedModel], recorder: Recorder, watch: Watch) -> None:
        self._models, self._recorder, self._watch = models, recorder, watch

    def collect(self) -> Iterator[Metric]:
        by, role_of = ["tenant", "model"], ["model", "role"]
        requests = CounterMetricFamily("partywall_requests", "Requests", labels=[*by, "outcome"])
        tokens = CounterMetricFamily("partywall_tokens", "Tokens", labels=[*by, "kind"])
        for (tenant, name, what), count in self._recorder.meter.totals.items():
            family = tokens if what.endswith("_tokens") else requests
            family.add_metric([tenant, name, what.removesuffix("_tokens")], count)
        yield from (requests, tokens)

        states = GaugeMetricFamily("partywall_state", "1 for the state", labels=[*role_of, "state"])
        replays = CounterMetricFamily("partywall_replays", "Replays", labels=[*role_of, "outcome"])
        share = GaugeMetricFamily("partywall_replay_share", "Share replayed", labels=role_of)
        pages = GaugeMetricFamily("partywall_pages", "Cache pages", labels=[*role_of, "state"])
        for name, model in self._models.items():
            for role, runtime in model.runtimes.items():
                states.add_metric([name, role, model.state_of(role)], 1)
                if isinstance(runtime, Replayed):
                    memory = runtime.engine.loaded.scheduler.pool.memory
                    pages.add_metric([name, role, "free"], free := memory.free_pages)
                    pages.add_metric([name, role, "owned"], len(memory.owners) - free)
                    share.add_metric([name, role], runtime.share_achieved)
                    for outcome, count in runtime.outcomes.items():
                        replays.add_metric([name, role, outcome], count)
        yield from (states, replays, share, pages)

        name, labels = "partywall_sentinel_timestamp_seconds", [*role_of, "replica"]
        probed = GaugeMetricFamily(name, "When its latest probe ended", labels=labels)
        for target, time in self._watch.sentinel.last_result.items():
            probed.add_metric([target.model.name, target.role, target.replica or ""], time)
        yield probed
        yield GaugeMetricFamily("partywall_ledger_failing", "1 if so", self._recorder.failing)
