"""Quotas owns this gateway's reservations, and holds each tenant to its quotas.

`admit` reserves a request and a guess at its tokens; `settle` replaces the guess with the truth.
The store decides, so that all gateways share one count; if it cannot, the job is refused. A tenant
with no quota costs nothing here.
"""

import asyncio
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from partywall.errors import RequestError
from partywall.gateway.outcome import Outcome
from partywall.runtimes.job import Chat, Generation, Job
from partywall.store.allowances import Allowances, Shortfall
from partywall.store.database import StoreError
from partywall.store.tenant_store import Tenant

_CHARACTERS_IN_A_TOKEN = 4
_SECONDS_TO_WAIT = 5
_UNITS = {
    "requests_per_minute": "requests a minute",
    "tokens_per_minute": "tokens a minute",
    "concurrency": "requests at once",
}


class Quotas:
    def __init__(self, allowances: Allowances, gateway: str) -> None:
        self._allowances = allowances
        self._gateway = gateway
        # A tenant has one place in the thread's queue, however many requests it sends.
        self._tenant_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # One thread does all the counting, in order. Only it changes the three tables below.
        self._thread = ThreadPoolExecutor(1)
        self._reserved: dict[str, int] = {}  # tokens, by the id of an admitted job
        self._running: Counter[str] = Counter()
        self._unwritten: dict[str, tuple[Tenant, int]] = {}  # corrections that the store lacks
        allowances.forget(gateway)

    async def admit(self, tenant: Tenant, job: Job) -> None:
        """Raises RequestError. The job must be settled either way: a slow grant may yet arrive."""
        if not tenant.has_quota:
            return
        try:
            async with self._tenant_locks[tenant.name], asyncio.timeout(_SECONDS_TO_WAIT):
                asked = self._thread.submit(self._reserve, tenant, job)
                shortfall = await asyncio.wrap_future(asked)
        except (StoreError, TimeoutError):
            message = "Quotas cannot be checked at the moment."
            raise RequestError(message, status=503, code="store_unavailable") from None
        if shortfall:
            limit = f"{getattr(tenant, shortfall.quota):,} {_UNITS[shortfall.quota]}"
            raise RequestError(
                f"This tenant's quota is {limit}, and it has none to spare.",
                status=429,
                code="rate_limit_exceeded",
                retry_after=shortfall.seconds or 1,
            )

    async def settle(self, tenant: Tenant, job: Job, outcome: Outcome) -> None:
        if not tenant.has_quota:
            return
        settled = self._thread.submit(self._release, tenant, job.id, outcome.billable.total_tokens)
        if outcome.ending == "finished":
            # The reply waits for this. Otherwise the caller's next request could reach another
            # gateway while this one still counts as running, and be refused.
            await asyncio.wait([asyncio.wrap_future(settled)], timeout=_SECONDS_TO_WAIT)

    async def keep_writing(self) -> None:
        """What could not be written while the store was away."""
        while True:
            await asyncio.sleep(1)
            if self._unwritten:
                await asyncio.wrap_future(self._thread.submit(self._write_corrections))

    def _reserve(self, tenant: Tenant, job: Job) -> Shortfall | None:
        tokens = _likely_tokens(job.generation)
        shortfall = self._allowances.take(tenant, self._gateway, self._running[tenant.name], tokens)
        if shortfall is None:
            self._reserved[job.id] = tokens
            self._running[tenant.name] += 1
        return shortfall

    def _release(self, tenant: Tenant, job_id: str, used: int) -> None:
        if (reserved := self._reserved.pop(job_id, None)) is None:  # it was not admitted
            return
        self._running[tenant.name] -= 1
        _, owed = self._unwritten.get(tenant.name, (tenant, 0))
        self._unwritten[tenant.name] = (tenant, owed + used - reserved)
        self._write_corrections()

    def _write_corrections(self) -> None:
        with suppress(StoreError):  # the tenant cache logs it
            for name, (tenant, tokens) in list(self._unwritten.items()):
                self._allowances.settle(tenant, self._gateway, self._running[name], tokens)
                del self._unwritten[name]


def _likely_tokens(generation: Generation) -> int:
    """Set aside until the true count is known, so that many prompts cannot all pass at once."""
    tokens = 0
    for prompt in generation.prompts:
        if isinstance(prompt, Chat):
            tokens += sum(len(m["content"]) for m in prompt.messages) // _CHARACTERS_IN_A_TOKEN
        else:
            tokens += len(prompt) // (_CHARACTERS_IN_A_TOKEN if isinstance(prompt, str) else 1)
    return tokens
