"""Carries requests from the event loop to the engine's thread, and updates back.

Each request has a channel of its own, found by the identity of its sequences and by no id.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from partywall.engine.chores import Chore
from partywall.engine.scheduler import Scheduler
from partywall.engine.sequence import Failure, Sequence, Update
from partywall.engine.thread import EngineThread
from partywall.errors import RequestError, describe_without_content
from partywall.isolation.domain import PUBLIC, Domain
from partywall.isolation.errors import IsolationError
from partywall.isolation.memory import pages_for
from partywall.runtimes.chat.grammar import INVALID_SCHEMA
from partywall.runtimes.embedded.choice import Choice, make_choices
from partywall.runtimes.embedded.loading import LoadedModel
from partywall.runtimes.embedded.provenance import make_receipt
from partywall.runtimes.errands import Errands
from partywall.runtimes.in_flight import InFlight
from partywall.runtimes.protocol import (
    CachePolicy,
    Event,
    Generation,
    State,
    Status,
    Usage,
)

_FAILURES = {
    Failure.NOT_FINITE: (
        400,
        "logits_not_finite",
        "The model's arithmetic overflowed on this prompt.",
    ),
    Failure.GRAMMAR: (400, INVALID_SCHEMA, "This request's schema is too complex to follow."),
    Failure.STEP: (503, "engine_error", "The engine failed during this request. Send it again."),
    Failure.HALTED: (503, "model_unavailable", "This model has stopped serving."),
}
_SHARE_OF_A_CORE = 0.2
_log = logging.getLogger(__name__)


def _error_for(failure: Failure) -> RequestError:
    status, code, message = _FAILURES[failure]
    return RequestError(message, status=status, code=code)


class EmbeddedRuntime:
    def __init__(self, name: str, loaded: LoadedModel) -> None:
        self.state: State = "starting"
        self.context = loaded.plan.context
        self.on_violation: Callable[[str], object] = lambda summary: None
        self._name = name
        self.loaded = loaded
        self._channels: dict[Sequence, asyncio.Queue[Update]] = {}
        self._in_flight = InFlight()
        self._errands = Errands(_SHARE_OF_A_CORE)
        self._chores: set[asyncio.Event] = set()
        self._cause: str | None = None
        self._secrets: dict[str, bytes] = {}

    def status(self) -> Status:
        return Status("embedded", self.state, self.context, self._cause)

    async def start(self) -> None:
        post = asyncio.get_running_loop().call_soon_threadsafe
        self._engine = EngineThread(
            self.loaded.scheduler,
            deliver=lambda updates: post(self._deliver, updates),
            on_halt=lambda error: post(self._halt, error),
        )
        self.state = "serving"

    async def close(self) -> None:
        await asyncio.to_thread(self._engine.stop)

    def set_tenants(self, tenants: Mapping[str, CachePolicy]) -> None:
        current = {name: tenant.cache_secret for name, tenant in tenants.items()}
        purged = [name for name, secret in self._secrets.items() if current.get(name) != secret]
        self._secrets = current
        reserves = {n: pages_for(t.cache_reserve) for n, t in tenants.items() if t.cache_reserve}
        fit = sum(reserves.values()) <= self.loaded.plan.reservable_pages
        if not fit:
            _log.error("the cache of %s cannot hold the new reserves; it keeps the old", self._name)

        def apply(scheduler: Scheduler) -> None:
            for tenant in purged:
                scheduler.pool.purge(tenant)
            if fit:
                scheduler.pool.set_reserves(reserves)

        self._engine.send(apply)

    async def generate(self, domain: Domain, generation: Generation) -> AsyncGenerator[Event, None]:
        with self._in_flight.counting(domain.tenant, len(generation.prompts) * generation.choices):
            choices = {c.sequence: c for c in await self.choices(domain, generation)}
            sequences, tally = list(choices), generation.tally
            firsts = sequences[:: generation.choices]
            tally.prompt_tokens = sum(sequence.prompt_length for sequence in firsts)
            digests: dict[Sequence, bytes] = {}
            reasoning_tokens = 0
            with self._running(sequences) as channel:
                while len(digests) < len(sequences):
                    update = await channel.get()
                    if update.failure is not None:
                        raise _error_for(update.failure)
                    if update.is_last:
                        digests[update.sequence] = update.digest
                    elif update.sequence.waits_for_its_grammar:
                        await self._advance_grammars(domain.tenant, sequences)
                    tally.completion_tokens += len(update.tokens)
                    yield (delta := choices[update.sequence].delta(update))
                    reasoning_tokens += len(delta.tokens) * bool(delta.reasoning)
        outputs = [sequence.tokens[sequence.prompt_length :] for sequence in sequences]
        yield Usage(
            tally.prompt_tokens,
            tally.completion_tokens,
            sum(sequence.cached_tokens or 0 for sequence in firsts),
            make_receipt(
                self.loaded.provenance, generation, outputs, [digests[s] for s in sequences]
            ),
            reasoning_tokens,
        )

    async def choices(self, domain: Domain, generation: Generation) -> list[Choice]:
        make = partial(make_choices, self.loaded, domain, generation)
        return await self._errands.run(domain.tenant, make)

    async def _advance_grammars(self, tenant: str, sequences: list[Sequence]) -> None:
        """Off the engine's thread, which meanwhile leaves these sequences out of its steps."""
        waiting = [s.constraint for s in sequences if s.constraint and s.waits_for_its_grammar]

        def prepare() -> None:
            for constraint in waiting:
                constraint.prepare()

        await self._errands.run(tenant, prepare)
        self._engine.send(lambda _: None)

    async def do(self, tenant: str, chore: Chore, *, urgent: bool) -> None:
        """Returns once the chore has run on the engine's thread, or the engine has halted."""
        done, post = asyncio.Event(), asyncio.get_running_loop().call_soon_threadsafe

        def then_say_so() -> Chore:
            yield from chore
            post(done.set)

        if self.state == "serving":
            self._chores.add(done)
            self._engine.send(
                lambda _: self._engine.chores.add(tenant, then_say_so(), urgent=urgent)
            )
            try:
                await done.wait()
            finally:
                self._chores.remove(done)

    def wipe(self) -> None:
        sequences = list(self._channels)
        self._deliver([Update(sequence, failure=Failure.HALTED) for sequence in sequences])

        def clear(scheduler: Scheduler) -> None:
            scheduler.roster.remove(*sequences)
            for tenant in scheduler.pool.accounts.held().keys() - {PUBLIC.tenant}:
                scheduler.pool.purge(tenant)

        self._engine.send(clear)

    @contextmanager
    def _running(self, sequences: list[Sequence]) -> Iterator[asyncio.Queue[Update]]:
        if self.state != "serving":
            raise _error_for(Failure.HALTED)
        channel: asyncio.Queue[Update] = asyncio.Queue()
        self._channels.update(dict.fromkeys(sequences, channel))
        self._engine.send(lambda scheduler: scheduler.roster.add(*sequences))
        try:
            yield channel
        finally:
            if left := [s for s in sequences if self._channels.pop(s, None)]:
                self._engine.send(lambda scheduler: scheduler.roster.remove(*left))

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if channel := self._channels.get(update.sequence):
                channel.put_nowait(update)
                if update.is_last:
                    del self._channels[update.sequence]

    def _halt(self, error: Exception) -> None:
        """Its books cannot be trusted, so only a restart brings it back."""
        violation = isinstance(error, IsolationError)
        self.state = "refused"
        self._cause = str(error) if violation else describe_without_content(error)
        _log.critical("%s has stopped serving, and its cache is wiped: %s", self._name, self._cause)
        for done in self._chores:
            done.set()
        self._deliver([Update(sequence, failure=Failure.HALTED) for sequence in self._channels])
        if violation:
            self.on_violation(f"A check of the cache failed: {error}.")
