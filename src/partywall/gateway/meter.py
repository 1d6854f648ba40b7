"""Meter owns the counts and timings of this gateway's requests since it started, for display.

Bills are made from the store's usage, which the recorder writes.
"""

import time
from collections import Counter, defaultdict
from functools import cache

import prometheus_client

from partywall.gateway.outcome import Outcome
from partywall.runtimes.job import Chat, Job
from partywall.store.tenant_store import Tenant

# The names, labels and buckets are those of OpenTelemetry's conventions for GenAI servers.
_GEN_AI = ["gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model"]
_DURATIONS = [0.01 * 2**power for power in range(14)]
_PER_TOKEN = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5]
_TO_FIRST_TOKEN = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5]
_TO_FIRST_TOKEN += [10, 30, 60]  # ours, for long prompts


def _counter(name: str, about: str, *labels: str) -> prometheus_client.Counter:
    return prometheus_client.Counter(name, about, labels, registry=None)


def _histogram(
    name: str, about: str, buckets: list[float], *labels: str
) -> prometheus_client.Histogram:
    labels = (*_GEN_AI, *labels)
    return prometheus_client.Histogram(name, about, labels, buckets=buckets, registry=None)


class Meter:
    def __init__(self) -> None:
        requests = _counter("partywall_requests", "Requests", "tenant", "model", "outcome")
        tokens = _counter("partywall_tokens", "Tokens", "tenant", "model", "kind")
        responses = _counter("partywall_responses", "HTTP responses", "route", "status", "model")
        duration = _histogram(
            "gen_ai_server_request_duration_seconds", "To the last byte", _DURATIONS, "error_type"
        )
        first = _histogram(
            "gen_ai_server_time_to_first_token_seconds", "From its arrival", _TO_FIRST_TOKEN
        )
        each = _histogram(
            "gen_ai_server_time_per_output_token_seconds", "After the first", _PER_TOKEN
        )
        queue = _histogram("partywall_queue_time_seconds", "Until it ran", _TO_FIRST_TOKEN)
        self.metrics = [requests, tokens, responses, duration, first, each, queue]
        self.in_flight: Counter[str] = Counter()  # jobs, by model
        # By a tenant's id: requests by how they ended, and tokens by their kind.
        self.totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        # Finding a series by its labels takes several times as long as adding to it.
        self._requests_of = cache(requests.labels)
        self._tokens_of = cache(tokens.labels)
        self._responses_of = cache(responses.labels)
        self._duration_of = cache(duration.labels)
        self._first_token_of = cache(first.labels)
        self._each_token_of = cache(each.labels)
        self._queue_of = cache(queue.labels)

    def count(self, tenant: Tenant, job: Job, outcome: Outcome, arrived: float) -> None:
        totals = self.totals[tenant.id]
        totals[outcome.ending] += 1
        self._requests_of(tenant.name, job.model, outcome.ending).inc()
        if (usage := outcome.billable).total_tokens:
            for kind, count in (
                ("prompt", usage.prompt_tokens),
                ("cached", usage.cached_tokens or 0),
                ("completion", usage.completion_tokens),
            ):
                totals[kind] += count
                self._tokens_of(tenant.name, job.model, kind).inc(count)
        self._time(job, outcome, arrived)

    def count_response(self, route: str, status: int, model: str) -> None:
        self._responses_of(route, status, model).inc()

    def _time(self, job: Job, outcome: Outcome, arrived: float) -> None:
        operation = "chat" if isinstance(job.generation.prompts[0], Chat) else "text_completion"
        labels = (operation, "partywall", job.model)
        error = outcome.error.code or str(outcome.error.status) if outcome.error else ""
        error = "cancelled" if outcome.ending == "cancelled" else error
        self._duration_of(*labels, error).observe(time.monotonic() - arrived)
        if outcome.ending != "finished":
            return
        timing = outcome.timing
        self._queue_of(*labels).observe(timing.handed_over - arrived + outcome.usage.seconds_queued)
        # An upstream engine sends the tokens of any other reply all at once.
        if timing.first_token and (job.is_live or not outcome.replicas):
            self._first_token_of(*labels).observe(timing.first_token - arrived)
            if (later := outcome.usage.completion_tokens / job.generation.choice_count - 1) > 0:
                self._each_token_of(*labels).observe(
                    (timing.last_token - timing.first_token) / later
                )
