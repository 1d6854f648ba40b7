"""Refusals keeps refused requests from filling the ledger: past a few, they are only counted."""

import time
from collections import Counter

from partywall.store.ledger import Entry
from partywall.store.tenant_store import Tenant

LISTED_IN_A_PERIOD = 10  # for each tenant
_SECONDS_IN_A_PERIOD = 60


class Refusals:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()  # by a tenant's id
        self._began = time.monotonic()

    def lists_another(self, tenant: Tenant) -> bool:
        """Counts a refusal, and returns whether it gets an entry of its own."""
        self._counts[tenant.id] += 1
        return self._counts[tenant.id] <= LISTED_IN_A_PERIOD

    def take_counts(self, *, early: bool = False) -> list[Entry]:
        """When the period is over, an entry for each tenant that had more than were listed."""
        if not early and time.monotonic() < self._began + _SECONDS_IN_A_PERIOD:
            return []
        counts = self._counts
        self._counts = Counter()
        self._began = time.monotonic()
        return [
            Entry("refusals", {"tenant": identity, "tenant_id": identity, "count": unlisted})
            for identity, count in counts.items()
            if (unlisted := count - LISTED_IN_A_PERIOD) > 0
        ]
