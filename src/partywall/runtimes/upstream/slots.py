"""Slots owns the table of which domain's prompt is in each slot of a llama.cpp replica.

A request may reuse a slot's cache only if the table says for sure that the slot is its domain's.
"""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from partywall.isolation.domain import Domain
from partywall.runtimes.upstream.claim import Claim
from partywall.runtimes.upstream.dialect import Json
from partywall.runtimes.upstream.link import EngineError

# A request that was abandoned before it began may yet run, after the next one in its slot.
_SECONDS_UNSURE = 10.0


@dataclass
class _Slot:
    number: int
    owner: tuple[Domain, int | None] | None = None  # with the claim's tenure
    unsure_until: float = 0.0


@dataclass
class Seat:
    fields: Json
    began: bool = False  # set once the engine has read the prompt


class Slots:
    def __init__(
        self, count: int, claim: Claim, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.claim = claim
        self.proven = False  # whether admission has shown that reuse keeps domains apart
        self._clock = clock
        # Used longest ago first. Shuffled, so that two gateways seldom want the same one.
        self._idle = [
            _Slot(number) for number in secrets.SystemRandom().sample(range(count), count)
        ]
        self._waiting: dict[str, deque[asyncio.Future[_Slot]]] = {}

    @asynccontextmanager
    async def seat(self, domain: Domain, *, probing: bool = False) -> AsyncIterator[Seat]:
        slot = await self._take(domain)
        try:
            if not self.claim.may_send:
                raise EngineError("this gateway's lease on its slots has lapsed")
            owner = domain, self.claim.tenure
            reuse = slot.owner == owner and (probing or (self.proven and owner[1] is not None))
            seat = Seat({"id_slot": slot.number, "cache_prompt": reuse})
            sure, slot.owner = self._clock() >= slot.unsure_until, owner if reuse else None
            refused = False
            try:
                yield seat
            except EngineError as error:
                refused = error.is_refusal
                raise
            finally:
                if seat.began and sure:
                    slot.owner = owner
                elif not (seat.began or refused):
                    slot.unsure_until = self._clock() + _SECONDS_UNSURE
        finally:
            self._give_back(slot)

    async def _take(self, domain: Domain) -> _Slot:
        if self._idle:
            own = [slot for slot in self._idle if slot.owner and slot.owner[0] == domain]
            now = self._clock()
            slot = own[-1] if own else min(self._idle, key=lambda slot: slot.unsure_until > now)
            self._idle.remove(slot)
            return slot
        turn: asyncio.Future[_Slot] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(domain.tenant, deque()).append(turn)
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._give_back(turn.result())
            raise

    def _give_back(self, slot: _Slot) -> None:
        """Tenants take turns, so that one's backlog does not hold up another."""
        while self._waiting:
            line = self._waiting.pop(tenant := next(iter(self._waiting)))
            turn = line.popleft()
            if line:
                self._waiting[tenant] = line
            if not turn.cancelled():
                turn.set_result(slot)
                return
        self._idle.append(slot)
