"""Meter owns the counts of what tenants have used: since the start, and not yet in the store.

Counts that the store could not take are kept, and written with the next ones.
"""

import asyncio
from collections import Counter, defaultdict
from functools import cache

import prometheus_client

from partywall.gateway.outcome import Outcome
from partywall.runtimes.job import Job
from partywall.store.database import StoreError
from partywall.store.usage import DailyUsage, UsageKey

_SECONDS_BETWEEN_WRITES = 0.25


class Meter:
    def __init__(self, usage: DailyUsage) -> None:
        self.requests = prometheus_client.Counter(
            "partywall_requests", "Requests", ["tenant", "model", "outcome"], registry=None
        )
        self.tokens = prometheus_client.Counter(
            "partywall_tokens", "Tokens", ["tenant", "model", "kind"], registry=None
        )
        # Finding a series by its labels takes several times as long as adding to it.
        self._requests_of = cache(self.requests.labels)
        self._tokens_of = cache(self.tokens.labels)
        self._usage = usage
        self._unwritten: defaultdict[UsageKey, Counter[str]] = defaultdict(Counter)

    def charge(self, job: Job, outcome: Outcome) -> None:
        self._requests_of(job.tenant, job.model, outcome.ending).inc()
        usage = outcome.billable
        if not usage.total_tokens:
            return
        unwritten = self._unwritten[UsageKey(str(job.generation.today), job.tenant, job.model)]
        unwritten["requests"] += 1
        for kind, count in (
            ("prompt", usage.prompt_tokens),
            ("cached", usage.cached_tokens or 0),
            ("completion", usage.completion_tokens),
        ):
            unwritten[f"{kind}_tokens"] += count
            self._tokens_of(job.tenant, job.model, kind).inc(count)

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_WRITES)
            await self.flush()

    async def flush(self) -> None:
        if not (unwritten := self._unwritten):
            return
        self._unwritten = defaultdict(Counter)
        try:
            await asyncio.to_thread(self._usage.add, unwritten)
        except Exception as error:
            for key, counts in unwritten.items():
                self._unwritten[key].update(counts)
            if not isinstance(error, StoreError):  # the recorder logs those
                raise
