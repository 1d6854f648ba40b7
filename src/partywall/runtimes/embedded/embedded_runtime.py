"""EmbeddedRuntime carries jobs from the event loop to the engine's thread, and outputs back.

Each job has a channel of its own. An output finds it by the identity of its sequence, and never by
an id, which two jobs could share.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from importlib.metadata import version

from partywall.engine.background import BackgroundWork
from partywall.engine.engine_core import EngineCore
from partywall.engine.page_budget import pages_for_a_reserved_page
from partywall.engine.scheduler import Scheduler
from partywall.engine.sequence import Failure, Sequence, SequenceOutput
from partywall.errors import RequestError, describe_without_content
from partywall.isolation.domain import PUBLIC, era_of
from partywall.isolation.layout import pages_for
from partywall.isolation.violations import IsolationError
from partywall.runtimes.chat.grammar import INVALID_SCHEMA
from partywall.runtimes.embedded.choice import Choice, count_prompt_tokens, make_choices
from partywall.runtimes.embedded.loading import LoadedModel
from partywall.runtimes.embedded.provenance import hashes_used, how_it_was_read, make_receipt
from partywall.runtimes.events import Events, PromptCounted, Usage
from partywall.runtimes.in_flight import InFlight
from partywall.runtimes.job import Job
from partywall.runtimes.protocol import (
    CachePolicy,
    Health,
    OnViolation,
    RuntimeStatus,
    Violation,
    build_name,
)
from partywall.runtimes.tenant_executor import TenantExecutor
from partywall.supervisor import Supervisor

_FAILURES = {
    Failure.NOT_FINITE: (
        400,
        "logits_not_finite",
        "The model's arithmetic overflowed on this prompt.",
    ),
    Failure.GRAMMAR: (400, INVALID_SCHEMA, "This request's schema is too complex to follow."),
    Failure.UNREAD: (408, "request_timeout", "The stream was read too slowly."),
    Failure.STEP: (503, "engine_error", "The engine failed during this request. Send it again."),
    Failure.HALTED: (503, "model_unavailable", "This model has stopped serving."),
}
_SHARE_OF_A_CORE = 0.2
# Outputs of one job. The engine does not wait for a slow reader.
_MOST_UNREAD = 2**14
_log = logging.getLogger(__name__)


def _error_for(failure: Failure) -> RequestError:
    status, code, message = _FAILURES[failure]
    return RequestError(message, status=status, code=code)


def _remove(sequence: Sequence, scheduler: Scheduler) -> None:
    scheduler.batch.remove(sequence)


class EmbeddedRuntime:
    def __init__(self, name: str, loaded: LoadedModel) -> None:
        self.health: Health = "starting"
        self.loaded = loaded
        model = loaded.provenance
        self.builds = [build_name(version("partywall"), model["hashes"], model["weights"])]
        self._provenance = model | {"context": loaded.plan.context}
        self._name = name
        self._channels: dict[Sequence, asyncio.Queue[SequenceOutput]] = {}
        self._in_flight = InFlight()
        self._executor = TenantExecutor(_SHARE_OF_A_CORE)
        self._awaited_work: set[asyncio.Event] = set()
        self._cause: str | None = None
        self._secrets: dict[str, bytes] = {}

    @asynccontextmanager
    async def running(self, tasks: Supervisor, on_violation: OnViolation) -> AsyncIterator[None]:
        post = asyncio.get_running_loop().call_soon_threadsafe
        self._core = EngineCore(
            self.loaded.scheduler,
            deliver=lambda outputs: post(self._deliver, outputs),
            on_halt=lambda error: post(self._halt, error, on_violation),
        )
        self.health = "serving"
        try:
            yield
        finally:
            await asyncio.to_thread(self._core.stop)

    async def generate(self, job: Job) -> Events:
        with self._in_flight.counting(job.tenant, job.generation.choice_count):
            if job.generation.only_counts:
                yield PromptCounted(0)
                yield Usage(counted_tokens=await self._count(job))
                return
            choices = {choice.sequence: choice for choice in await self.make_choices(job)}
            sequences = list(choices)
            firsts = sequences[:: job.generation.n]
            prompt_tokens = count_prompt_tokens(job.generation, list(choices.values()))
            yield PromptCounted(prompt_tokens)

            digests: dict[Sequence, bytes] = {}
            reasoning_tokens = 0
            queued = time.monotonic()
            with self._scheduled(sequences) as channel:
                while len(digests) < len(sequences):
                    output = await channel.get()
                    if output.failure is not None:
                        raise _error_for(output.failure)
                    if output.is_last:
                        digests[output.sequence] = output.digest
                    elif output.sequence.waits_for_its_grammar:
                        await self._advance_grammars(job.tenant, sequences)
                    delta = choices[output.sequence].delta(output)
                    reasoning_tokens += delta.token_count if delta.reasoning else 0
                    yield delta

        replies = [sequence.tokens[sequence.prompt_length :] for sequence in sequences]
        in_order = [digests[sequence] for sequence in sequences]
        first = choices[sequences[0]]
        encoder = self.loaded.encoder
        model = self._provenance | how_it_was_read(
            job.generation, encoder, first.looseness, is_as_at_first=first.is_as_at_first
        )
        model["hashes"] = hashes_used(self.loaded.provenance["hashes"], encoder, job.generation)
        yield Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=sum(map(len, replies)),
            cached_tokens=sum(sequence.cached_tokens or 0 for sequence in firsts),
            reasoning_tokens=reasoning_tokens,
            receipt=make_receipt(model, job.generation, replies, in_order),
            seconds_queued=max(0, min(one.first_admitted for one in sequences) - queued),
        )

    def status(self) -> RuntimeStatus:
        context = self.loaded.plan.context
        return RuntimeStatus(
            "embedded", self.health, context, self._cause, (), "exact", self.builds
        )

    def hold_back(self, replicas: Collection[str]) -> None:
        """It has none."""

    def drain(self, engines: Collection[str]) -> None:
        """It has none."""

    def set_tenants(self, tenants: Mapping[str, CachePolicy]) -> None:
        current = {name: tenant.cache_secret for name, tenant in tenants.items()}
        purged = {name: old for name, old in self._secrets.items() if current.get(name) != old}
        self._secrets = current
        reserves = {n: pages_for(t.cache_reserve) for n, t in tenants.items() if t.cache_reserve}
        fit = sum(reserves.values()) <= self.loaded.plan.reservable_pages
        rate = pages_for_a_reserved_page(self.loaded.runner.spec.layout)
        if not fit:
            _log.error("the cache of %s cannot hold the new reserves; it keeps the old", self._name)

        def apply(scheduler: Scheduler) -> None:
            for tenant, secret in purged.items():
                scheduler.pool.end_era(era_of(secret))
                scheduler.pool.purge(tenant)
            if fit:
                scheduler.pool.set_reserves({name: rate * n for name, n in reserves.items()})

        self._core.send(apply)

    def wipe(self) -> None:
        sequences = self._fail_every_job()

        def clear(scheduler: Scheduler) -> None:
            scheduler.batch.remove(*sequences)
            for tenant in scheduler.pool.accounts.held().keys() - {PUBLIC.tenant}:
                scheduler.pool.purge(tenant)

        self._core.send(clear)

    async def make_choices(self, job: Job, looseness: int | None = None) -> list[Choice]:
        """Renders the template and tokenises, on the tenant's own thread."""
        is_probe = job.probe is not None
        make = partial(make_choices, self.loaded, job.domain, job.generation, is_probe=is_probe)
        return await self._executor.run(job.tenant, partial(make, looseness=looseness))

    async def _count(self, job: Job) -> int:
        (prompt,) = job.generation.prompts
        loaded = self.loaded
        encode = partial(loaded.encoder.encode, prompt, loaded.plan.context, job.generation.today)
        return len((await self._executor.run(job.tenant, encode)).tokens)

    async def run_in_background(self, tenant: str, work: BackgroundWork, *, urgent: bool) -> None:
        """Returns once the work has run on the engine's thread, or the engine has halted."""
        done = asyncio.Event()
        loop = asyncio.get_running_loop()

        def then_say_so() -> BackgroundWork:
            yield from work
            loop.call_soon_threadsafe(done.set)

        if self.health == "serving":
            self._awaited_work.add(done)
            self._core.add_background_work(tenant, then_say_so(), urgent=urgent)
            try:
                await done.wait()
            finally:
                self._awaited_work.remove(done)

    async def _advance_grammars(self, tenant: str, sequences: list[Sequence]) -> None:
        """Off the engine's thread, which meanwhile leaves these sequences out of its steps."""
        waiting = [s.grammar for s in sequences if s.grammar and s.waits_for_its_grammar]

        def prepare() -> None:
            for grammar in waiting:
                grammar.prepare()

        await self._executor.run(tenant, prepare)
        self._core.wake()

    @contextmanager
    def _scheduled(self, sequences: list[Sequence]) -> Iterator[asyncio.Queue[SequenceOutput]]:
        """Leaving this takes whatever is unfinished out of the batch."""
        if self.health != "serving":
            raise _error_for(Failure.HALTED)
        channel: asyncio.Queue[SequenceOutput] = asyncio.Queue()
        self._channels.update(dict.fromkeys(sequences, channel))
        self._core.send(lambda scheduler: scheduler.batch.add(*sequences))
        try:
            yield channel
        finally:
            if left := [s for s in sequences if self._channels.pop(s, None)]:
                self._core.send(lambda scheduler: scheduler.batch.remove(*left))

    def _deliver(self, outputs: list[SequenceOutput]) -> None:
        for output in outputs:
            if channel := self._channels.get(output.sequence):
                if channel.qsize() > _MOST_UNREAD:
                    output = SequenceOutput(output.sequence, failure=Failure.UNREAD)
                    self._core.send(partial(_remove, output.sequence))
                channel.put_nowait(output)
                if output.is_last:
                    del self._channels[output.sequence]

    def _fail_every_job(self) -> list[Sequence]:
        sequences = list(self._channels)
        self._deliver([SequenceOutput(sequence, failure=Failure.HALTED) for sequence in sequences])
        return sequences

    def _halt(self, error: Exception, on_violation: OnViolation) -> None:
        """The pool's records cannot be trusted, so only a restart brings the engine back."""
        violation = isinstance(error, IsolationError)
        self.health = "refused"
        self._cause = str(error) if violation else describe_without_content(error)
        _log.critical("%s has stopped serving, and its cache is wiped: %s", self._name, self._cause)
        for done in self._awaited_work:
            done.set()
        self._fail_every_job()
        if violation:
            on_violation(Violation(f"A check of the cache failed: {error}."))
