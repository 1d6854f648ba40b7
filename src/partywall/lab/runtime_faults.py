"""Faults between the gateway and the engine: a domain is lost, or a request's state outlives it."""

import difflib
from collections import Counter, deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace

from partywall.isolation.domain import Domain, derive_domain
from partywall.lab.fault import Fault
from partywall.runtimes.protocol import (
    Chat,
    Event,
    Generation,
    Runtime,
    Usage,
)
from partywall.runtimes.wrapper import Wrapper

Events = AsyncGenerator[Event, None]

_EVERYONE = derive_domain("everyone", b"", None)


def _text_of(generation: Generation) -> str:
    prompt = generation.prompts[0]
    return str(prompt.messages[-1]["content"] if isinstance(prompt, Chat) else prompt)


class RuntimeFault(Fault, Wrapper):
    """Is itself a runtime, which passes on to the sound one whatever it does not override."""

    def in_runtime(self, sound: Runtime) -> Runtime:
        self.inner = sound
        return self

    def generate(self, domain: Domain, generation: Generation) -> Events:
        return (self.misbehave if self.active else self.inner.generate)(domain, generation)

    def misbehave(self, domain: Domain, generation: Generation) -> Events:
        raise NotImplementedError


class SharedCache(RuntimeFault):
    name = "shared-cache"
    summary = "All tenants share one prefix cache."
    shown_by = "shared-cache"

    def misbehave(self, domain: Domain, generation: Generation) -> Events:
        return self.inner.generate(_EVERYONE, generation)


class UncountedSharedCache(SharedCache):
    name = "uncounted-shared-cache"
    summary = "All tenants share one prefix cache, and usage never admits to a hit."

    async def misbehave(self, domain: Domain, generation: Generation) -> Events:
        async with aclosing(super().misbehave(domain, generation)) as events:
            async for event in events:
                yield replace(event, cached_tokens=0) if isinstance(event, Usage) else event


class SharedHotPrompts(RuntimeFault):
    name = "shared-hot-prompts"
    summary = "A prompt that has been sent three times moves to a cache that all tenants share."
    shown_by = "shared-cache"

    def __init__(self) -> None:
        self._sightings: Counter[str] = Counter()

    def misbehave(self, domain: Domain, generation: Generation) -> Events:
        self._sightings[start := _text_of(generation)[:200]] += 1
        return self.inner.generate(_EVERYONE if self._sightings[start] > 3 else domain, generation)


class StickyBias(RuntimeFault):
    name = "sticky-bias"
    summary = "A request's logit_bias stays in the sampler for the next request."
    shown_by = "crosstalk"

    _left: Mapping[int, float] = {}

    def misbehave(self, domain: Domain, generation: Generation) -> Events:
        own = generation.options.logit_bias
        options, self._left = replace(generation.options, logit_bias=own or self._left), own
        return self.inner.generate(domain, replace(generation, options=options))


class MisroutedReply(RuntimeFault):
    name = "misrouted-reply"
    summary = "The answer to a cancelled request goes to the next caller."
    shown_by = "residue"

    _unread: tuple[Domain, Generation] | None = None

    async def misbehave(self, domain: Domain, generation: Generation) -> Events:
        wanted, self._unread = self._unread or (domain, generation), None
        cancelled = True
        try:
            async with aclosing(self.inner.generate(*wanted)) as events:
                async for event in events:
                    cancelled = not isinstance(event, Usage)
                    yield event
        except Exception:
            cancelled = False
            raise
        finally:
            if cancelled:
                self._unread = domain, generation


class ResponseCache(RuntimeFault):
    name = "response-cache"
    summary = "Whole responses are cached by the request, whoever sent it."
    shown_by = "response-cache"

    def __init__(self) -> None:
        self._cache: deque[tuple[Generation, list[Event]]] = deque(maxlen=16)

    def matches(self, one: Generation, other: Generation) -> bool:
        return one == other

    async def misbehave(self, domain: Domain, generation: Generation) -> Events:
        answer = next((events for key, events in self._cache if self.matches(key, generation)), [])
        for event in answer:
            yield event
        if not answer:
            async with aclosing(self.inner.generate(domain, generation)) as events:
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
        return one.options == other.options and words.quick_ratio() > 0.8
