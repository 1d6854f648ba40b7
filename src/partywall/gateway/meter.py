"""Meter owns the counts of what tenants have used: since the start, and not yet in the store."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import fields

from partywall.runtimes.protocol import Generation, Tally
from partywall.store.database import StoreError
from partywall.store.usage import DailyUsage, UsageKey

_SECONDS_BETWEEN_WRITES = 0.25
_KINDS = [field.name for field in fields(Tally)]


class Meter:
    def __init__(self, usage: DailyUsage) -> None:
        # By (tenant, model, what is counted).
        self.totals: Counter[tuple[str, str, str]] = Counter()
        self._usage = usage
        self._unwritten: defaultdict[UsageKey, Counter[str]] = defaultdict(Counter)

    def add(self, tenant: str, model: str, generation: Generation, outcome: str) -> None:
        """A request that was refused, or that failed, is not charged for."""
        self.totals[tenant, model, outcome] += 1
        if outcome != "failed" and generation.tally != Tally():
            tokens = {kind: getattr(generation.tally, kind) for kind in _KINDS}
            key = UsageKey(str(generation.today), tenant, model)
            self._unwritten[key].update(tokens, requests=1)
            for kind, count in tokens.items():
                self.totals[tenant, model, kind] += count

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_WRITES)
            await self.flush()

    async def flush(self) -> None:
        unwritten, self._unwritten = self._unwritten, defaultdict(Counter)
        try:
            if unwritten:
                await asyncio.to_thread(self._usage.add, unwritten)
        except StoreError:  # the recorder logs it
            for key, counts in unwritten.items():
                self._unwritten[key].update(counts)
