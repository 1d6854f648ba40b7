"""Meter owns the counts of what tenants have used since this gateway started, for display.

Bills are made from the store's usage, which the recorder writes.
"""

from collections import Counter, defaultdict
from functools import cache

import prometheus_client

from partywall.gateway.outcome import Outcome
from partywall.runtimes.job import Job
from partywall.store.tenant_store import Tenant


class Meter:
    def __init__(self) -> None:
        self.requests = prometheus_client.Counter(
            "partywall_requests", "Requests", ["tenant", "model", "outcome"], registry=None
        )
        self.tokens = prometheus_client.Counter(
            "partywall_tokens", "Tokens", ["tenant", "model", "kind"], registry=None
        )
        # By a tenant's id: requests by how they ended, and tokens by their kind.
        self.totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        # Finding a series by its labels takes several times as long as adding to it.
        self._requests_of = cache(self.requests.labels)
        self._tokens_of = cache(self.tokens.labels)

    def count(self, tenant: Tenant, job: Job, outcome: Outcome) -> None:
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
