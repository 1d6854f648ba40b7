"""Quotas owns this gateway's reservations, and holds each tenant to its quotas.

`admit` reserves a request and a guess at its tokens; `settle` replaces the guess with the truth.
The store decides, so that all gateways share one count; if it cannot, the job is refused. A tenant
with no quota costs nothing here.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from partywall.errors import RequestError
from partywall.gateway.outcome import Outcome
from partywall.runtimes.job import Chat, Generation, Job
from partywall.store.allowances import Allowances, Correction, Shortfall
from partywall.store.database import StoreError
from partywall.store.tenant_store import Tenant

Result = TypeVar("Result")

_CHARACTERS_IN_A_TOKEN = 4
_SECONDS_TO_WAIT = 5
_SECONDS_BETWEEN_RECOUNTS = 2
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
        # One thread does all the counting, in order. Only it changes what follows.
        self._thread = ThreadPoolExecutor(1)
        self._reserved: dict[str, int] = {}  # tokens, by the id of an admitted job
        self._running: Counter[str] = Counter()
        self._unwritten: dict[str, tuple[Tenant, int]] = {}  # corrections that the store lacks
        self._in_doubt: list[tuple[Tenant, int]] = []  # the batch of those that it may lack
        self._admitted: dict[str, Tenant] = {}  # by id, all that the store may count as running
        self._writer = allowances.new_writer()
        self._batches = 0
        allowances.forget(gateway)

    async def admit(self, tenant: Tenant, job: Job) -> None:
        """Raises RequestError. The job must be settled either way: a slow grant may yet arrive."""
        if not tenant.has_quota:
            return
        try:
            async with asyncio.timeout(_SECONDS_TO_WAIT), self._tenant_locks[tenant.name]:
                shortfall = await self._in_order(self._reserve, tenant, job)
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

    def settle(self, tenant: Tenant, job: Job, outcome: Outcome) -> asyncio.Future[None] | None:
        """The future ends when the store has been told, or has failed."""
        if not tenant.has_quota:
            return None
        return self._in_order(self._release, tenant, job.id, outcome.billable.total_tokens)

    async def keep_writing(self) -> None:
        """What could not be written while the store was away, and what a failover has lost."""
        while True:
            for _ in range(_SECONDS_BETWEEN_RECOUNTS):
                await asyncio.sleep(1)
                if self._unwritten or self._in_doubt:
                    await self._in_order(self._write_corrections)
            if self._admitted:
                await self._in_order(self._recount)

    def _in_order(self, work: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def _reserve(self, tenant: Tenant, job: Job) -> Shortfall | None:
        tokens = _likely_tokens(job.generation)
        running = self._running[tenant.id]
        try:
            shortfall = self._allowances.take(tenant, self._gateway, running, tokens)
        except StoreError:
            self._owe(tenant, 0)  # the store may count it as running all the same
            raise
        if shortfall is None:
            self._reserved[job.id] = tokens
            self._running[tenant.id] += 1
            self._admitted[tenant.id] = tenant
        return shortfall

    def _release(self, tenant: Tenant, job_id: str, used: int) -> None:
        if (reserved := self._reserved.pop(job_id, None)) is None:  # it was not admitted
            return
        self._running[tenant.id] -= 1
        self._owe(tenant, used - reserved)
        self._write_corrections()

    def _recount(self) -> None:
        """A request whose end was lost would hold its place for as long as this gateway runs."""
        with suppress(StoreError):
            stored = self._allowances.running_on(self._gateway)
            for identity in stored.keys() | +self._running:
                tenant = self._admitted.get(identity)
                if tenant and stored.get(identity, 0) != self._running[identity]:
                    self._owe(tenant, 0)
            self._write_corrections()

    def _owe(self, tenant: Tenant, tokens: int) -> None:
        _, owed = self._unwritten.get(tenant.id, (tenant, 0))
        self._unwritten[tenant.id] = (tenant, owed + tokens)

    def _write_corrections(self) -> None:
        with suppress(StoreError):  # the tenant cache logs it
            while self._in_doubt or self._unwritten:
                if not self._in_doubt:
                    self._in_doubt = list(self._unwritten.values())
                    self._unwritten = {}
                    self._batches += 1
                batch = [Correction(t, self._running[t.id], owed) for t, owed in self._in_doubt]
                self._allowances.correct(self._gateway, batch, self._writer, self._batches)
                self._in_doubt = []


def _likely_tokens(generation: Generation) -> int:
    """Set aside until the true count is known, so that many prompts cannot all pass at once."""
    tokens = 0
    for prompt in generation.prompts:
        if isinstance(prompt, Chat):
            tokens += sum(len(m["content"]) for m in prompt.messages) // _CHARACTERS_IN_A_TOKEN
        else:
            tokens += len(prompt) // (_CHARACTERS_IN_A_TOKEN if isinstance(prompt, str) else 1)
    return tokens
