"""Checks a request's length, picks its domain's replica, and relays the answer."""

import asyncio
import hashlib
import logging
import os
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from partywall.config import UpstreamConfig
from partywall.engine.vetting import TOO_HEAVY, is_safe_to_compile
from partywall.errors import RequestError, SetupError
from partywall.isolation.domain import Domain
from partywall.runtimes.chat.calling import TAGGED
from partywall.runtimes.chat.grammar import lark_for, unenforceable
from partywall.runtimes.chat.reading import Thinking
from partywall.runtimes.errands import Errands
from partywall.runtimes.form import Form
from partywall.runtimes.in_flight import InFlight
from partywall.runtimes.lengths import check_token_ids, completion_budget, too_long
from partywall.runtimes.protocol import (
    CachePolicy,
    Chat,
    Delta,
    Event,
    Generation,
    Prompt,
    State,
    Status,
    Usage,
    form_of,
    param_of,
)
from partywall.runtimes.upstream.admission import MOST_MISCOUNT
from partywall.runtimes.upstream.claim import ClaimStore
from partywall.runtimes.upstream.counting import Counter
from partywall.runtimes.upstream.described_tools import with_calls_read, without_tools
from partywall.runtimes.upstream.engine import Engine
from partywall.runtimes.upstream.forwarding import Job
from partywall.runtimes.upstream.link import ConnectionLostError, EngineError
from partywall.runtimes.upstream.merging import merged
from partywall.runtimes.upstream.replica import Replica

Events = AsyncGenerator[Event, None]

# A request that kills one engine must not be shown to them all.
_MOST_DELIVERIES = 2
_MOST_UNTRIED_REFERENCES = 64
_log = logging.getLogger(__name__)


class UpstreamRuntime:
    def __init__(self, config: UpstreamConfig, claims: ClaimStore) -> None:
        self._config, self._claims = config, claims
        self._key = _key_of(config)
        self._errands = Errands(share=1)  # the engines do not need this machine's cores
        self._counter = Counter(config.tokenizer, self._errands)
        self._replicas: list[Replica] = []
        self._in_flight = InFlight()

    @property
    def state(self) -> State:
        if any(replica.engine for replica in self._replicas):
            return "serving"
        states = {replica.status().state for replica in self._replicas}
        return "starting" if "starting" in states or not states else "refused"

    @property
    def context(self) -> int:
        engines = filter(None, (replica.engine for replica in self._replicas))
        return min((engine.context for engine in engines), default=self._config.context or 0)

    def status(self) -> Status:
        replicas = [replica.status() for replica in self._replicas]
        causes = dict.fromkeys(replica.cause for replica in replicas if replica.cause)
        cause = "; ".join(causes) if self.state == "refused" else None
        return Status(self._config.runtime, self.state, self.context, cause, replicas)

    async def start(self) -> None:
        settings = self._config, self._key, self._counter, self._claims
        self._replicas = [Replica(url, *settings) for url in self._config.urls]

    def set_tenants(self, tenants: Mapping[str, CachePolicy]) -> None:
        """A purge changes the domain, and with it the salt. Engines have nothing to be told."""

    def wipe(self) -> None:
        """No engine can. A quarantine changes every domain instead, and so every salt."""

    async def close(self) -> None:
        await asyncio.gather(*(replica.close() for replica in self._replicas))

    async def generate(self, domain: Domain, generation: Generation) -> Events:
        _refuse_what_engines_lack(generation)
        if form := form_of(generation.prompts[0]):
            await self._errands.run(domain.tenant, partial(_refuse_what_may_kill_an_engine, form))
        begun, deliveries, failure = False, 0, EngineError("no replica is serving")
        with self._in_flight.counting(domain.tenant, len(generation.prompts) * generation.choices):
            for replica in self._ranked(domain.digest + generation.affinity.encode()):
                aimed_elsewhere = generation.probe and generation.probe.replica != replica.url
                if aimed_elsewhere or (engine := replica.engine) is None:
                    continue
                generation.replicas.append(replica.url)
                try:
                    async with aclosing(self._generate_on(engine, domain, generation)) as events:
                        async for event in events:
                            begun = True
                            yield event
                    return
                except ConnectionLostError as error:
                    replica.lose(failure := error)
                    deliveries += not error.never_sent
                except EngineError as error:
                    if error.is_refusal and not begun:
                        raise RequestError(
                            "The engine refused this request.", code="engine_refused"
                        ) from None
                    _log.error("%s failed a request: %s", replica.url, failure := error)
                    deliveries += 1
                if begun or deliveries == _MOST_DELIVERIES:
                    break
        message = "The engine failed during this request. Send it again."
        raise RequestError(message, status=503, code="engine_error") from failure

    def _ranked(self, key: bytes) -> list[Replica]:
        """The same order on every gateway. A replica that goes moves only its own domains."""
        return sorted(self._replicas, key=lambda r: hashlib.sha256(key + r.url.encode()).digest())

    async def _generate_on(self, engine: Engine, domain: Domain, generation: Generation) -> Events:
        options, context = generation.options, self.context
        jobs: list[tuple[Job, int]] = []
        _check_ids(options.logit_bias, engine, "logit_bias")
        form = form_of(generation.prompts[0])  # a chat is its request's only prompt
        for prompt in generation.prompts:
            if isinstance(prompt, Chat) and not engine.takes_tools:
                prompt = without_tools(prompt)
            room = context - (options.max_tokens or context)
            tokens = self._counter.estimate(engine, prompt, room) or await self._count(
                engine, domain, prompt
            )
            budget = completion_budget(tokens, options.max_tokens, context, param_of(prompt))
            for choice in range(generation.choices):
                job = Job(prompt, options, budget, generation.stream, choice, len(jobs))
                jobs.append((job, tokens))
        usages: list[Usage] = []
        # Until the engine gives its counts, a piece stands for a token.
        generation.tally.prompt_tokens = sum(tokens for job, tokens in jobs if not job.choice)
        streams = [self._checked(engine, domain, *job) for job in jobs]
        if form.tools and not engine.takes_tools:
            streams = [with_calls_read(stream, form) for stream in streams]
        async with aclosing(merged(streams)) as events:
            async for event in events:
                if isinstance(event, Delta):
                    generation.tally.completion_tokens += 1
                    yield event
                else:
                    usages.append(event)
        yield Usage(
            sum(usage.prompt_tokens for usage in usages),
            sum(usage.completion_tokens for usage in usages),
            sum(usage.cached_tokens or 0 for usage in usages),
            reasoning_tokens=sum(usage.reasoning_tokens for usage in usages),
        )

    async def _count(self, engine: Engine, domain: Domain, prompt: Prompt) -> int:
        if isinstance(prompt, list):
            _check_ids(prompt, engine, "prompt")
        tokens = (
            await self._counter.count(engine, prompt, self.context, domain.tenant) if prompt else 0
        )
        longest = engine.facts.longest_prompt
        if longest and longest < tokens < self.context:
            count = f"a prompt may have only {longest}, and this one has {tokens}"
            raise too_long(self.context, count, param_of(prompt))
        return tokens

    async def _checked(self, engine: Engine, domain: Domain, job: Job, tokens: int) -> Events:
        """Holds back the finish, or all that is not streamed, until the engine's count is known."""
        held: list[Delta] = []
        async with aclosing(engine.complete(domain, job)) as events:
            async for event in events:
                if isinstance(event, Usage):
                    usage = event
                elif job.stream and not event.finish:
                    yield event
                else:
                    held.append(event)
        # The first figure may have been only an estimate.
        if _far_short(usage, tokens) and _far_short(
            usage, await self._count(engine, domain, job.prompt)
        ):
            raise EngineError(f"it read only {usage.prompt_tokens} tokens of {tokens}")
        for delta in held:
            yield delta
        # A prompt is counted once, however many choices it has.
        yield replace(usage, prompt_tokens=0, cached_tokens=0) if job.choice else usage


def _far_short(usage: Usage, tokens: int) -> bool:
    return usage.prompt_tokens < 0.9 * tokens - MOST_MISCOUNT


def _check_ids(tokens: Mapping[int, float] | list[int], engine: Engine, param: str) -> None:
    if tokens and engine.facts.vocabulary is None:
        message = f"Token ids in `{param}` are not supported: this model's vocabulary is not known."
        raise RequestError(message, param=param, code="unsupported_parameter")
    check_token_ids(tokens, engine.facts.vocabulary or 0, param)


def _refuse_what_engines_lack(generation: Generation) -> None:
    if generation.options.echo:
        message = "`echo` is not supported by this model."
        raise RequestError(message, param="echo", code="unsupported_parameter")
    if generation.options.max_tokens == 0:
        raise RequestError("`max_tokens` must be at least 1 for this model.", param="max_tokens")


def _refuse_what_may_kill_an_engine(form: Form) -> None:
    """Their compilers recurse as llguidance does. Few references make no long chain."""
    lark = lark_for(form, TAGGED, Thinking.NEVER)
    doubtful = lark.count('"$ref"') > _MOST_UNTRIED_REFERENCES or "patternProperties" in lark
    if doubtful and not is_safe_to_compile(lark):
        raise unenforceable(form, TOO_HEAVY)


def _key_of(config: UpstreamConfig) -> str | None:
    if config.api_key_env is None:
        return None
    key = os.environ.get(config.api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        # Its value is not shown, in case it is the key itself.
        raise SetupError(f"the variable that api_key_env names for {config.urls[0]} holds no key")
    return key
