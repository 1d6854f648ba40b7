"""Recomputes a share of an embedded model's responses, and says how each came out.

It stands outside the runtime, so it judges what the gateway was given, by the gateway's own copy
of the request. Both stay in memory.
"""

import asyncio
import logging
import secrets
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, nullcontext
from typing import Literal, NamedTuple

from partywall.engine.chores import Chore
from partywall.engine.constraint import GrammarError
from partywall.errors import RequestError, describe_without_content
from partywall.isolation.domain import Domain
from partywall.runtimes.chat.grammar import INVALID_SCHEMA
from partywall.runtimes.embedded.choice import Choice
from partywall.runtimes.embedded.recompute import Recomputed, recompute
from partywall.runtimes.embedded.runtime import EmbeddedRuntime
from partywall.runtimes.protocol import (
    Delta,
    Event,
    Generation,
    Runtime,
    Usage,
    join_by_choice,
)
from partywall.runtimes.wrapper import Wrapper

Outcome = Literal["matched", "differed", "failed", "dropped"]

# Each holds a prompt and its reply. A small share needs less room for a burst.
_MOST_WAITING_PER_TENANT = 64
_MOST_WAITING_AT_A_SMALL_SHARE = 8
_SMALL_SHARE = 0.1
_log = logging.getLogger(__name__)


class _Sent(NamedTuple):
    choices: dict[int, Delta]
    counts: tuple[int, int] | None  # None: it was cut off


def _joined(events: list[Event]) -> _Sent:
    """Far smaller than its events, for what may be a long wait."""
    last = events[-1]
    return _Sent(
        join_by_choice(event for event in events if isinstance(event, Delta)),
        (last.prompt_tokens, last.completion_tokens) if isinstance(last, Usage) else None,
    )


class Replayed(Wrapper):
    """`serving` makes the responses. It is `engine` itself, unless the lab has come between."""

    def __init__(
        self, serving: Runtime, engine: EmbeddedRuntime, share: float | Literal["hold"]
    ) -> None:
        self.outcomes: Counter[Outcome] = Counter()
        self.on_outcome: Callable[[str, Outcome], object] = lambda request, outcome: None
        self._responses = 0
        self.inner, self.engine, self._share = serving, engine, share
        is_small = share != "hold" and share <= _SMALL_SHARE
        self._room = _MOST_WAITING_AT_A_SMALL_SHARE if is_small else _MOST_WAITING_PER_TENANT
        self._chance = secrets.SystemRandom()
        self._waiting: defaultdict[str, set[asyncio.Task[Outcome]]] = defaultdict(set)
        self._urgent: set[asyncio.Task[Outcome]] = set()
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @property
    def share_achieved(self) -> float:
        return (self.outcomes["matched"] + self.outcomes["differed"]) / max(1, self._responses)

    @property
    def is_replaying(self) -> bool:
        return any([self._urgent, *self._waiting.values()])

    async def catch_up(self) -> None:
        """With the replays of the probes' responses so far."""
        if self._urgent:
            await asyncio.wait(self._urgent)

    async def close(self) -> None:
        for check in self._urgent.union(*self._waiting.values()):
            check.cancel()
        await super().close()

    def generate(self, domain: Domain, generation: Generation) -> AsyncGenerator[Event, None]:
        events = self.inner.generate(domain, generation)
        self._responses += 1
        if generation.probe and generation.probe.replay_all:
            return self._sampled(domain, generation, events, urgent=True)
        if self._share == "hold":
            return self._held(domain, generation, events)
        if self._chance.random() < self._share:
            return self._sampled(domain, generation, events)
        return events

    async def _held(
        self, domain: Domain, generation: Generation, events: AsyncGenerator[Event, None]
    ) -> AsyncGenerator[Event, None]:
        async with aclosing(events):
            made = [event async for event in events]
        if await self._check(domain, generation, _joined(made), urgent=True) != "matched":
            message = "This response could not be verified, and so it was not sent."
            raise RequestError(message, status=503, code="unverified")
        for event in made:
            yield event

    async def _sampled(
        self,
        domain: Domain,
        generation: Generation,
        events: AsyncGenerator[Event, None],
        *,
        urgent: bool = False,
    ) -> AsyncGenerator[Event, None]:
        delivered: list[Event] = []
        try:
            async with aclosing(events):
                async for event in events:
                    delivered.append(event)
                    yield event
        finally:
            waiting = self._urgent if urgent else self._waiting[domain.tenant]
            if delivered and len(waiting) >= (_MOST_WAITING_PER_TENANT if urgent else self._room):
                self.outcomes["dropped"] += 1
            elif delivered:
                check = self._check(domain, generation, _joined(delivered), urgent=urgent)
                waiting.add(task := asyncio.create_task(check))
                task.add_done_callback(waiting.discard)

    async def _check(
        self, domain: Domain, generation: Generation, sent: _Sent, *, urgent: bool
    ) -> Outcome:
        outcome: Outcome = "failed"
        post = asyncio.get_running_loop().call_soon_threadsafe

        def chore(choices: list[Choice]) -> Chore:
            nonlocal outcome
            try:
                result = yield from recompute(self.engine.loaded, generation, choices, sent.choices)
            except (MemoryError, OSError, GrammarError) as error:
                _log.error("a replay could not run: %s", describe_without_content(error))
            else:
                outcome = "matched" if _agree(result, sent) else "differed"
            # From here, so that it holds even if the caller has left.
            post(self._count, generation, outcome)

        # One at a time for a tenant, so that only one of its grammars waits in memory.
        async with nullcontext() if urgent else self._turns[domain.tenant]:
            try:
                choices = await self.engine.choices(domain, generation)
            except RequestError as error:  # it was answered, and should have been refused
                outcome = "failed" if error.code == INVALID_SCHEMA else "differed"
                self._count(generation, outcome)
                return outcome
            await self.engine.do(domain.tenant, chore(choices), urgent=urgent)
        return outcome

    def _count(self, generation: Generation, outcome: Outcome) -> None:
        self.outcomes[outcome] += 1
        self.on_outcome("" if generation.probe else generation.id, outcome)


def _agree(result: Recomputed, sent: _Sent) -> bool:
    counts = result.prompt_tokens, sum(len(choice.tokens) for choice in result.choices.values())
    return result.choices == sent.choices and sent.counts in (None, counts)
