"""Faults between the gateway and the engine: a domain is lost, or a request's state outlives it."""

import difflib
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import replace

from partywall.isolation.domain import derive_domain
from partywall.lab.fault import Fault
from partywall.runtimes.events import Event, Events, Usage
from partywall.runtimes.job import Chat, Generation, Job
from partywall.runtimes.protocol import CachePolicy, Health, OnViolation, Runtime, RuntimeStatus
from partywall.supervisor import Supervisor

_EVERYONE = derive_domain("everyone", b"", None)


def _text_of(generation: Generation) -> str:
    prompt = generation.prompts[0]
    return str(prompt.messages[-1]["content"] if isinstance(prompt, Chat) else prompt)


class RuntimeFault(Fault):
    """Is itself a runtime, which passes on everything but `generate` to the sound one."""

    def in_runtime(self, sound: Runtime) -> Runtime:
        self.sound = sound
        return self

    def misbehave(self, job: Job) -> Events:
        raise NotImplementedError

    def generate(self, job: Job) -> Events:
        return self.misbehave(job) if self.active else self.sound.generate(job)

    def running(
        self, tasks: Supervisor, on_violation: OnViolation
    ) -> AbstractAsyncContextManager[None]:
        return self.sound.running(tasks, on_violation)

    @property
    def health(self) -> Health:
        return self.sound.health

    @property
    def builds(self) -> Sequence[str]:
        return self.sound.builds

    def hold_back(self, replicas: Collection[str]) -> None:
        self.sound.hold_back(replicas)

    def drain(self, engines: Collection[str]) -> None:
        self.sound.drain(engines)

    def status(self) -> RuntimeStatus:
        return self.sound.status()

    def set_tenants(self, tenants: Mapping[str, CachePolicy]) -> None:
        self.sound.set_tenants(tenants)

    def wipe(self) -> None:
        self.sound.wipe()


class SharedCache(RuntimeFault):
    name = "shared-cache"
    summary = "All tenants share one prefix cache."
    shown_by = "shared-cache"

    def misbehave(self, job: Job) -> Events:
        return self.sound.generate(replace(job, domain=_EVERYONE))


class UncountedSharedCache(SharedCache):
    name = "uncounted-shared-cache"
    summary = "All tenants share one prefix cache, and usage never admits to a hit."

    async def misbehave(self, job: Job) -> Events:
        async with aclosing(super().misbehave(job)) as events:
            async for event in events:
                yield replace(event, cached_tokens=0) if isinstance(event, Usage) else event


class SharedHotPrompts(RuntimeFault):
    name = "shared-hot-prompts"
    summary = "A prompt that has been sent three times moves to a cache that all tenants share."
    shown_by = "shared-cache"

    def __init__(self) -> None:
        self._sightings: Counter[str] = Counter()

    def misbehave(self, job: Job) -> Events:
        start = _text_of(job.generation)[:200]
        self._sightings[start] += 1
        hot = self._sightings[start] > 3
        return self.sound.generate(replace(job, domain=_EVERYONE) if hot else job)


class StickyBias(RuntimeFault):
    name = "sticky-bias"
    summary = "A request's logit_bias stays in the sampler for the next request."
    shown_by = "crosstalk"

    _left: Mapping[int, float] = {}

    def misbehave(self, job: Job) -> Events:
        own = job.generation.sampling
        sampling = replace(own, logit_bias=own.logit_bias or self._left)
        self._left = own.logit_bias
        generation = replace(job.generation, sampling=sampling)
        return self.sound.generate(replace(job, generation=generation))


class MisroutedReply(RuntimeFault):
    name = "misrouted-reply"
    summary = "The answer to a cancelled request goes to the next caller."
    shown_by = "residue"

    _unread: Job | None = None

    async def misbehave(self, job: Job) -> Events:
        wanted = self._unread or job
        self._unread = None
        cancelled = True
        try:
            async with aclosing(self.sound.generate(wanted)) as events:
                async for event in events:
                    cancelled = not isinstance(event, Usage)
                    yield event
        except Exception:
            cancelled = False
            raise
        finally:
            if cancelled:
                self._unread = job


class ResponseCache(RuntimeFault):
    name = "response-cache"
    summary = "Whole responses are cached by the request, whoever sent it."
    shown_by = "response-cache"

    def __init__(self) -> None:
        self._cache: deque[tuple[Generation, list[Event]]] = deque(maxlen=16)

    def matches(self, one: Generation, other: Generation) -> bool:
        return one == other

    async def misbehave(self, job: Job) -> Events:
        generation = job.generation
        answer = next((events for key, events in self._cache if self.matches(key, generation)), [])
        for event in answer:
            yield event
        if not answer:
            async with aclosing(self.sound.generate(job)) as events:
                async for event in events:
                    answer.append(event)
                    if isinstance(event, Usage):
                        self._cache.append((generation, answer))
                    yield event


class SimilarityCache(ResponseCache):
    name = "similarity-cache"
    summary = "A request gets the cached response to one that is much like it, whoever sent that."

    def matches(self, one: Generation, other: Generation) -> bool:
        words = difflib.SequenceMatcher(None, _text_of(one).split(), _text_of(other).split())
        return one.sampling == other.sampling and words.quick_ratio() > 0.8
