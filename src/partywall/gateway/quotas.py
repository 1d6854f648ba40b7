"""Quotas owns this gateway's reservations, and holds each tenant to its quotas.

`admit` reserves a request and a guess at its tokens; `settle` replaces the guess with the truth.
The store decides, so that all gateways share one count; if it cannot, the job is refused. A tenant
with no quota costs nothing here. Jobs that arrive together, or end together, share one write.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from partywall.errors import RequestError
from partywall.gateway.outcome import Outcome
from partywall.gateway.rate_headers import rate_headers
from partywall.patience import patience
from partywall.runtimes.job import Chat, Generation, Job
from partywall.store.allowances import Allowances, Correction, Grant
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


@dataclass
class _Turn:
    """One tenant's jobs that are put to the store together."""

    tokens: dict[str, int]  # by a job's id
    grants: asyncio.Future[dict[str, Grant]] | None = None  # once it has begun


class Quotas:
    def __init__(self, allowances: Allowances, gateway: str) -> None:
        self._allowances = allowances
        self._gateway = gateway
        # A tenant has one place in the thread's queue, however many requests it sends.
        self._tenant_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._next_turns: dict[str, _Turn] = {}  # by a tenant's id
        self._ended: dict[str, tuple[Tenant, int]] = {}  # by a job's id, with the tokens it used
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

    async def admit(self, tenant: Tenant, job: Job, headers: dict[str, str]) -> None:
        """Raises RequestError. The job must be settled either way: a slow grant may yet arrive.

        What the tenant has left is added to the response's headers.
        """
        if not tenant.has_quota:
            return
        try:
            async with patience(_SECONDS_TO_WAIT):
                grant = await self._in_its_turn(tenant, job)
        except (StoreError, TimeoutError):
            message = "Quotas cannot be checked at the moment."
            raise RequestError(message, status=503, code="store_unavailable") from None
        headers |= rate_headers(tenant, grant)
        if shortfall := grant.shortfall:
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
        self._ended[job.id] = (tenant, outcome.billable.total_tokens)
        return self._in_order(self._release, job.id)

    async def keep_writing(self) -> None:
        """What could not be written while the store was away, and what a failover has lost."""
        while True:
            for _ in range(_SECONDS_BETWEEN_RECOUNTS):
                await asyncio.sleep(1)
                if self._unwritten or self._in_doubt:
                    await self._in_order(self._write_corrections)
            if self._admitted:
                await self._in_order(self._recount)

    async def _in_its_turn(self, tenant: Tenant, job: Job) -> Grant:
        turn = self._next_turns.setdefault(tenant.id, _Turn({}))
        turn.tokens[job.id] = likely_prompt_tokens(job.generation)
        try:
            async with self._tenant_locks[tenant.name]:
                if turn.grants is None:
                    del self._next_turns[tenant.id]
                    turn.grants = self._in_order(self._reserve, tenant, turn.tokens)
                return (await asyncio.shield(turn.grants))[job.id]
        finally:
            if turn.grants is None:
                del turn.tokens[job.id]

    def _in_order(self, work: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)

    def _reserve(self, tenant: Tenant, tokens: dict[str, int]) -> dict[str, Grant]:
        running = self._running[tenant.id]
        try:
            answers = self._allowances.take(tenant, self._gateway, running, [*tokens.values()])
        except StoreError:
            self._owe(tenant, 0)  # the store may count them as running all the same
            raise
        grants = dict(zip(tokens, answers, strict=True))
        granted = {job: count for job, count in tokens.items() if grants[job].shortfall is None}
        self._reserved |= granted
        self._running[tenant.id] += len(granted)
        self._admitted[tenant.id] = tenant
        return grants

    def _release(self, job_id: str) -> None:
        """And any other that has ended, unless its grant may be behind this in the queue."""
        ended = [job for job in list(self._ended) if job in self._reserved]
        for job in ended:
            tenant, used = self._ended.pop(job)
            self._running[tenant.id] -= 1
            self._owe(tenant, used - self._reserved.pop(job))
        self._ended.pop(job_id, None)  # if it was not admitted
        if ended:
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


def likely_prompt_tokens(generation: Generation) -> int:
    """Set aside until the true count is known, so that many prompts cannot all pass at once."""
    query = generation.pooling and generation.pooling.query
    tokens = len(query or "") * len(generation.prompts) // _CHARACTERS_IN_A_TOKEN
    for prompt in generation.prompts:
        if isinstance(prompt, Chat):
            texts = (m["content"] + m.get("reasoning_content", "") for m in prompt.messages)
            tokens += sum(map(len, texts)) // _CHARACTERS_IN_A_TOKEN
        else:
            tokens += len(prompt) // (_CHARACTERS_IN_A_TOKEN if isinstance(prompt, str) else 1)
    return tokens
