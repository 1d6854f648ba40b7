"""Quotas owns this gateway's count of running requests, and holds each tenant to its quotas.

A tenant with no quota costs nothing here. For the others the store decides, so that all gateways
share one count; if it cannot, the request is refused.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass

from partywall.errors import RequestError
from partywall.runtimes.protocol import Chat, Event, Generation, Usage
from partywall.store.allowances import Allowances, Shortfall
from partywall.store.database import StoreError
from partywall.store.tenants import Tenant

_CHARACTERS_IN_A_TOKEN = 4
_SECONDS_TO_WAIT = 5
_UNITS = {
    "requests_per_minute": "requests a minute",
    "tokens_per_minute": "tokens a minute",
    "concurrency": "requests at once",
}


@dataclass
class _Ticket:
    tenant: Tenant
    reserved: int  # tokens
    held: bool = False


class Quotas:
    def __init__(self, allowances: Allowances) -> None:
        self._allowances = allowances
        self._gateway = ""
        # One thread does all the counting, in order. Only it touches the two tables below.
        self._thread = ThreadPoolExecutor(1)
        self._running: Counter[str] = Counter()
        self._unsettled: dict[str, tuple[Tenant, int]] = {}
        # A tenant has one place in that thread's queue, however many requests it sends.
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def start(self, gateway: str) -> None:
        self._gateway = gateway
        self._allowances.forget(gateway)

    async def keep_settling(self) -> None:
        """What could not be settled while the store was away."""
        while True:
            await asyncio.sleep(1)
            if self._unsettled:
                await asyncio.wrap_future(self._thread.submit(self._write_settlements))

    async def metered(
        self, tenant: Tenant, generation: Generation, events: AsyncGenerator[Event, None]
    ) -> AsyncGenerator[Event, None]:
        ticket, tally = _Ticket(tenant, _likely_tokens(generation)), generation.tally
        try:
            async with aclosing(events):
                await self._admit(ticket)
                async for event in events:
                    if isinstance(event, Usage):
                        # Before the reply ends, or the caller's next request could overtake it.
                        used = event.prompt_tokens + event.completion_tokens
                        settled = asyncio.wrap_future(self._settle(ticket, used))
                        await asyncio.wait([settled], timeout=_SECONDS_TO_WAIT)
                    yield event
        except Exception:
            self._settle(ticket, 0)
            raise
        finally:
            self._settle(ticket, tally.prompt_tokens + tally.completion_tokens)

    async def _admit(self, ticket: _Ticket) -> None:
        tenant = ticket.tenant
        try:
            async with self._turns[tenant.name], asyncio.timeout(_SECONDS_TO_WAIT):
                shortfall = await asyncio.wrap_future(self._thread.submit(self._take, ticket))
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

    def _take(self, ticket: _Ticket) -> Shortfall | None:
        name = ticket.tenant.name
        shortfall = self._allowances.take(
            ticket.tenant, self._gateway, self._running[name], ticket.reserved
        )
        ticket.held = shortfall is None
        self._running[name] += ticket.held
        return shortfall

    def _settle(self, ticket: _Ticket, used: int) -> Future[None]:
        """Only the first call for a ticket counts, and only if the ticket was granted."""

        def settle() -> None:
            if ticket.held:
                ticket.held, name = False, ticket.tenant.name
                self._running[name] -= 1
                _, owed = self._unsettled.get(name, (None, 0))
                self._unsettled[name] = ticket.tenant, owed + used - ticket.reserved
                self._write_settlements()

        return self._thread.submit(settle)

    def _write_settlements(self) -> None:
        with suppress(StoreError):  # the directory logs it
            for name, (tenant, tokens) in list(self._unsettled.items()):
                self._allowances.settle(tenant, self._gateway, self._running[name], tokens)
                del self._unsettled[name]


def _likely_tokens(generation: Generation) -> int:
    """Set aside until the true count is known, so that many prompts cannot all pass at once."""
    tokens = 0
    for prompt in generation.prompts:
        if isinstance(prompt, Chat):
            tokens += sum(len(m["content"]) for m in prompt.messages) // _CHARACTERS_IN_A_TOKEN
        else:
            tokens += len(prompt) // (_CHARACTERS_IN_A_TOKEN if isinstance(prompt, str) else 1)
    return tokens
