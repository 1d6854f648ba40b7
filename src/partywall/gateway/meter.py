"""Meter owns the counts and timings of this gateway's requests since it started, for display.

Bills are made from the store's usage, which the recorder writes.
"""

import time
from collections import Counter
from functools import cache
from typing import NamedTuple

import prometheus_client

from partywall.gateway.outcome import Outcome
from partywall.gateway.recent_traffic import RecentTraffic
from partywall.runtimes.job import Chat, Generation, Job
from partywall.store.tenant_store import Tenant

# The names, labels and buckets are those of OpenTelemetry's conventions for GenAI servers.
_GEN_AI = ["gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model"]
_DURATIONS = [0.01 * 2**power for power in range(14)]
_PER_TOKEN = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5]
_TO_FIRST_TOKEN = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5]
_TO_FIRST_TOKEN += [10, 30, 60]  # ours, for long prompts
_SAMPLES_AT_ONCE = 64


class _Sample(NamedTuple):
    tenant: Tenant
    model: str
    operation: str
    ending: str
    error: str
    tokens: tuple[int, int, int]  # that were charged: of the prompt, cached, and of the reply
    choices: int
    # In seconds.
    ended: float  # since 1970
    duration: float
    queued: float
    to_first_token: float | None
    decoding: float


def _operation_of(generation: Generation) -> str:
    if generation.pooling:
        return "embeddings" if generation.pooling.task == "embed" else "rerank"
    return "chat" if isinstance(generation.prompts[0], Chat) else "text_completion"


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
        self.recent = RecentTraffic()
        self._samples: list[_Sample] = []
        self._responses: Counter[tuple[str, int, str]] = Counter()
        # Finding a series by its labels takes several times as long as adding to it.
        self._requests_of = cache(requests.labels)
        self._tokens_of = cache(tokens.labels)
        self._responses_of = cache(responses.labels)
        self._duration_of = cache(duration.labels)
        self._first_token_of = cache(first.labels)
        self._each_token_of = cache(each.labels)
        self._queue_of = cache(queue.labels)

    def count(self, tenant: Tenant, job: Job, outcome: Outcome, arrived: float) -> None:
        """It keeps only figures, and none of the job's text."""
        error = outcome.error.code or str(outcome.error.status) if outcome.error else ""
        timing = outcome.timing
        # An upstream engine sends the tokens of any other reply all at once.
        is_gradual = (job.is_live or not outcome.replicas) and not job.generation.pooling
        usage = outcome.billable
        self._samples.append(
            _Sample(
                tenant,
                job.model,
                _operation_of(job.generation),
                outcome.ending,
                error,
                (usage.prompt_tokens, usage.cached_tokens or 0, usage.completion_tokens),
                job.generation.choice_count,
                time.time(),
                time.monotonic() - arrived,
                timing.handed_over - arrived + usage.seconds_queued,
                timing.first_token - arrived if is_gradual and timing.first_token else None,
                timing.last_token - timing.first_token,
            )
        )
        if len(self._samples) >= _SAMPLES_AT_ONCE:
            self.catch_up()

    def count_response(self, route: str, status: int, model: str) -> None:
        self._responses[route, status, model] += 1

    def catch_up(self) -> None:
        """Before the figures are read. Adding many at once costs each request much less."""
        for sample in self._samples:
            self._add_up(sample)
            self._time(sample)
        self._samples.clear()
        for labels, count in self._responses.items():
            self._responses_of(*labels).inc(count)
        self._responses.clear()

    def _add_up(self, sample: _Sample) -> None:
        name = sample.tenant.name
        self.recent.count(sample.ended, sample.ending, sample.duration)
        self._requests_of(name, sample.model, sample.ending).inc()
        if any(sample.tokens):
            for kind, count in zip(("prompt", "cached", "completion"), sample.tokens, strict=True):
                self._tokens_of(name, sample.model, kind).inc(count)

    def _time(self, sample: _Sample) -> None:
        labels = (sample.operation, "partywall", sample.model)
        error = "cancelled" if sample.ending == "cancelled" else sample.error
        self._duration_of(*labels, error).observe(sample.duration)
        if sample.ending != "finished":
            return
        self._queue_of(*labels).observe(sample.queued)
        if sample.to_first_token is not None:
            self._first_token_of(*labels).observe(sample.to_first_token)
            if (later := sample.tokens[-1] / sample.choices - 1) > 0:
                self._each_token_of(*labels).observe(sample.decoding / later)
