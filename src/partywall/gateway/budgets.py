"""Budgets holds each tenant to what it may spend in a month. A tenant with none costs nothing here.

This gateway's own charges count at once, and other gateways' when it next reads the store. A job's
likely cost is set aside while it runs, so that many cannot all pass on the last of a budget.
"""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from partywall.errors import OVER_BUDGET, RequestError
from partywall.gateway.quotas import likely_prompt_tokens
from partywall.money import Amount, amount_of
from partywall.patience import patience
from partywall.runtimes.events import Usage
from partywall.runtimes.job import Job
from partywall.store.database import StoreError
from partywall.store.tenant_store import Tenant
from partywall.store.usage import DailyUsage
from partywall.times import Month

_SECONDS_BETWEEN_READINGS = 1
_SECONDS_TRUSTED = 3
# By then the store has all of this gateway's charges.
_SECONDS_TO_SETTLE = 5
_SECONDS_TO_WAIT = 10
_LIKELY_REPLY_TOKENS = 4096
_TENANTS_PER_READING = 1000

# Hears of a tenant that is near or at its budget, with the month and what it has spent.
OnThreshold = Callable[[Tenant, Month, Amount], object]
_Place = tuple[Month, str]  # with a tenant's id


@dataclass(slots=True)
class _Spending:
    spent: Amount = 0
    read: float = -math.inf  # when the latest reading began
    charged: float = -math.inf
    reserved: Amount = 0
    told: tuple[Amount, bool] | None = None  # the budget, and whether it had been reached
    freed: asyncio.Event = field(default_factory=asyncio.Event)


class Budgets:
    def __init__(self, usage: DailyUsage, alert_at: float, on_threshold: OnThreshold) -> None:
        self.alert_at = alert_at  # a share of a budget
        self._usage = usage
        self._on_threshold = on_threshold
        self._spendings: dict[_Place, _Spending] = {}
        self._reservations: dict[str, tuple[_Spending, Month, Amount]] = {}  # by a job's id
        self._in_use: set[_Place] = set()  # since each was last read
        self._reading: asyncio.Task[bool] | None = None
        self._thread = ThreadPoolExecutor(1)

    async def admit(self, tenant: Tenant, job: Job) -> None:
        """Raises RequestError. It waits while jobs under way may use up the rest."""
        if tenant.monthly_budget is None:
            return
        budget = amount_of(tenant.monthly_budget)
        month = Month.of(job.generation.today)
        if (spending := self._spendings.get((month, tenant.id))) is None:
            spending = self._spendings.setdefault((month, tenant.id), _Spending())
        self._in_use.add((month, tenant.id))
        if time.monotonic() - spending.read > _SECONDS_BETWEEN_READINGS:
            await self._make_current((month, tenant.id), spending)
        if spending.spent < budget <= spending.spent + spending.reserved:
            await _wait_for_room(spending, budget)
        self._tell(tenant, month, spending)
        if spending.spent >= budget:
            raise RequestError(
                f"This tenant has spent its budget of {tenant.monthly_budget} for {month}. Ask the "
                "operator to raise it, or wait for the next month, which begins in UTC.",
                status=429,
                code=OVER_BUDGET,
            )
        likely = _likely_cost(job)
        spending.reserved += likely
        self._reservations[job.id] = (spending, month, likely)

    def settle(self, tenant: Tenant, job: Job, billable: Usage) -> None:
        """Before the charge is committed, or a reading could count it twice."""
        if reservation := self._reservations.pop(job.id, None):
            spending, month, likely = reservation
            spending.reserved -= likely
            spending.spent += job.cost_of(billable)
            spending.charged = time.monotonic()
            spending.freed.set()
            self._tell(tenant, month, spending)

    def _tell(self, tenant: Tenant, month: Month, spending: _Spending) -> None:
        budget = amount_of(tenant.monthly_budget or "0")
        if spending.spent < budget * self.alert_at:
            return
        if (state := (budget, spending.spent >= budget)) != spending.told:
            spending.told = state
            self._on_threshold(tenant, month, spending.spent)

    async def _make_current(self, place: _Place, spending: _Spending) -> None:
        """It waits only for a figure that is too old to trust."""
        now = time.monotonic()
        if now - spending.read < _SECONDS_TRUSTED:
            self._next_reading()
            return
        with suppress(TimeoutError):
            async with patience(_SECONDS_TO_WAIT):
                while await asyncio.shield(self._next_reading()):
                    if now - spending.read < _SECONDS_TRUSTED:
                        return
                    self._in_use.add(place)  # that reading had begun too long ago
        message = "Budgets cannot be checked at the moment."
        raise RequestError(message, status=503, code="store_unavailable")

    def _next_reading(self) -> asyncio.Task[bool]:
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        return self._reading

    async def _read(self) -> bool:
        """One reading serves every tenant that is due for one. Returns whether it worked."""
        began = time.monotonic()
        # Those that are nearly due come along, so that in time all share a reading.
        ages = {place: began - self._spendings[place].read for place in self._in_use}
        due = [place for place, age in ages.items() if age > _SECONDS_BETWEEN_READINGS / 2]
        if not due:
            return True
        month, _ = max(due, key=ages.__getitem__)
        ids = [identity for its_month, identity in due if its_month == month]
        ids = sorted(ids, key=lambda one: -ages[month, one])[:_TENANTS_PER_READING]
        read = partial(self._usage.spent, month, ids, in_full=math.inf in ages.values())
        try:
            stored = await asyncio.get_running_loop().run_in_executor(self._thread, read)
        except StoreError:  # the tenant cache logs it
            return False
        for identity in ids:
            spent = stored[identity]
            self._in_use.discard((month, identity))
            spending = self._spendings[month, identity]
            # Each figure may lack charges that the other has. Only the store's has refunds.
            is_settled = spending.charged < began - _SECONDS_TO_SETTLE
            spending.spent = spent if is_settled else max(spent, spending.spent)
            spending.read = began
        return True


async def _wait_for_room(spending: _Spending, budget: Amount) -> None:
    try:
        async with asyncio.timeout(_SECONDS_TO_WAIT):
            while spending.spent < budget <= spending.spent + spending.reserved:
                spending.freed.clear()
                await spending.freed.wait()
    except TimeoutError:
        message = "This tenant's requests under way may use up the rest of its budget."
        raise RequestError(message, status=429, code="rate_limit_exceeded", retry_after=1) from None


def _likely_cost(job: Job) -> Amount:
    generation = job.generation
    limit = generation.sampling.max_tokens
    reply = (_LIKELY_REPLY_TOKENS if limit is None else limit) * generation.choice_count
    return job.price.cost(max(1, likely_prompt_tokens(generation)), 0, reply)
