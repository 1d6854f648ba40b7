"""Slots owns the table of which domain's prompt is in each slot of a llama.cpp replica.

A request may reuse a slot's cache only if the table says for sure that the slot is its domain's.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from partywall.fair_queue import FairQueue
from partywall.isolation.domain import Domain
from partywall.json_values import Json
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.replica_lease import ReplicaLease

# A request that was abandoned before it began may yet run, after the next one in its slot.
_SECONDS_UNSURE = 10.0

# A domain, and the lease's tenure in which it used the slot.
_Owner = tuple[Domain, int | None]


@dataclass
class _Slot:
    number: int
    owner: _Owner | None = None
    unsure_until: float = 0.0


class SlotUse:
    """One request's use of a slot. The slot becomes its domain's only once this is confirmed."""

    def __init__(self, slot: _Slot, owner: _Owner, reuse: bool, now: float) -> None:
        self.fields: Json = {"id_slot": slot.number, "cache_prompt": reuse}
        self._slot = slot
        self._owner = owner
        self._sure = now >= slot.unsure_until
        self._confirmed = False
        slot.owner = owner if reuse else None

    def confirm(self) -> None:
        """For when the engine's output shows that it has read the prompt."""
        self._confirmed = True
        if self._sure:
            self._slot.owner = self._owner

    def end(self, now: float, *, refused: bool) -> None:
        if not (self._confirmed or refused):
            self._slot.unsure_until = now + _SECONDS_UNSURE


class Slots:
    def __init__(
        self, count: int, lease: ReplicaLease, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.lease = lease
        self.proven = False
        self._clock = clock
        # Used longest ago first. Shuffled, so that two gateways seldom want the same one.
        numbers = secrets.SystemRandom().sample(range(count), count)
        self._idle = [_Slot(number) for number in numbers]
        self._waiting = FairQueue[asyncio.Future[_Slot]]()

    def allow_reuse(self) -> None:
        """For when admission has shown that reuse keeps domains apart."""
        self.proven = True

    @asynccontextmanager
    async def use(self, domain: Domain, *, probing: bool = False) -> AsyncIterator[SlotUse]:
        slot = await self._take(domain)
        try:
            if not self.lease.may_send:
                raise EngineError("this gateway's lease on its slots has lapsed")
            tenure = self.lease.tenure
            trusted = probing or (self.proven and tenure is not None)
            reuse = trusted and slot.owner == (domain, tenure)
            use = SlotUse(slot, (domain, tenure), reuse, self._clock())
            refused = False
            try:
                yield use
            except EngineError as error:
                refused = error.is_refusal
                raise
            finally:
                use.end(self._clock(), refused=refused)
        finally:
            self._give_back(slot)

    async def _take(self, domain: Domain) -> _Slot:
        if self._idle:
            own = [slot for slot in self._idle if slot.owner and slot.owner[0] == domain]
            now = self._clock()
            slot = own[-1] if own else min(self._idle, key=lambda slot: slot.unsure_until > now)
            self._idle.remove(slot)
            return slot
        waiter: asyncio.Future[_Slot] = asyncio.get_running_loop().create_future()
        self._waiting.append(domain.tenant, waiter)
        try:
            return await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self._give_back(waiter.result())
            raise

    def _give_back(self, slot: _Slot) -> None:
        while self._waiting:
            tenant, waiter = self._waiting.take_turn()
            self._waiting.remove(tenant, waiter)
            if not waiter.cancelled():
                waiter.set_result(slot)
                return
        self._idle.append(slot)
