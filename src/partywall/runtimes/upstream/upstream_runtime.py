"""UpstreamRuntime owns a model's replicas, and runs each job on the one that its domain hashes to.

A live stream moves to another replica only before its first delta. A prompt that is too long is
never sent, and a reply to a prompt that the engine cut short is never finished.
"""

import hashlib
import logging
import os
import random
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name

from partywall.config import KnownBad, UpstreamConfig
from partywall.engine.schema_sandbox import TOO_HEAVY, is_safe_to_compile
from partywall.errors import ENGINE_REFUSED, RequestError, SetupError
from partywall.registry import ENGINES
from partywall.runtimes.chat.grammar import lark_for, unenforceable
from partywall.runtimes.chat.reply_reader import Thinking
from partywall.runtimes.chat.tool_calls import TAGGED
from partywall.runtimes.events import Delta, Events, PromptCounted, SentTo, Traced, Usage
from partywall.runtimes.in_flight import InFlight
from partywall.runtimes.job import Chat, CheckTime, Job, Prompt, output_format_of, param_of
from partywall.runtimes.lengths import MOST_LOGPROBS, check_token_ids, completion_budget, too_long
from partywall.runtimes.output_format import OutputFormat
from partywall.runtimes.protocol import (
    CachePolicy,
    Health,
    OnViolation,
    Protection,
    ReplicaStatus,
    RuntimeStatus,
)
from partywall.runtimes.tenant_executor import TenantExecutor
from partywall.runtimes.upstream.admission import MOST_MISCOUNT, AdmittedEngine, wants_scores
from partywall.runtimes.upstream.described_tools import without_tools
from partywall.runtimes.upstream.engine_client import ConnectionLostError, EngineError
from partywall.runtimes.upstream.engine_instance import ChoiceEnd
from partywall.runtimes.upstream.forwarding import ChoiceRequest
from partywall.runtimes.upstream.merging import merged
from partywall.runtimes.upstream.replica import Replica
from partywall.runtimes.upstream.replica_lease import LeaseStore
from partywall.runtimes.upstream.scorer import Scorer
from partywall.runtimes.upstream.token_counter import TokenCounter
from partywall.supervisor import Supervisor

# A request that kills one engine must not be shown to them all.
_MOST_DELIVERIES = 2
_MOST_UNTRIED_REFERENCES = 64
_ON_TRIAL = "it was down during a restore, and gets only probes until it passes them"
_log = logging.getLogger(__name__)


class UpstreamRuntime:
    def __init__(
        self,
        config: UpstreamConfig,
        leases: LeaseStore,
        admissions: object = None,
        known_bad: Sequence[KnownBad] = (),
    ) -> None:
        self._config = config
        self._leases = leases
        self._key = _key_of(config)
        self._executor = TenantExecutor(share=1)  # the engines do not need this machine's cores
        self._counter = TokenCounter(config.tokenizer, self._executor)
        self._replicas: list[Replica] = []
        self._held_back: Collection[str] = ()
        self._in_flight = InFlight()
        self.rescores = wants_scores(config.replay, resolve_name(ENGINES[config.runtime]))

    @asynccontextmanager
    async def running(self, tasks: Supervisor, on_violation: OnViolation) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for url in self._config.urls:
                parts = (self._key, self._counter, self._leases, tasks, on_violation)
                replica = Replica(url, self._config, *parts)
                stack.push_async_callback(replica.close)
                self._replicas.append(replica)
            yield

    async def generate(self, job: Job) -> Events:
        await self._refuse_what_engines_cannot_take(job)
        begun = False
        deliveries = 0
        with self._in_flight.counting(job.tenant, job.generation.choice_count):
            for replica, engine in self._serving_replicas_for(job):
                try:
                    # What the gateway can refuse by itself, no engine sees.
                    if self._counter.is_local:
                        requests = await self._requests_for(job, engine)
                    yield SentTo(replica.url)
                    if not self._counter.is_local:
                        requests = await self._requests_for(job, engine)
                    yield PromptCounted(sum(r.prompt_tokens for r in requests if not r.choice))
                    if replica.engine is not engine:  # it may have restarted, and be untested
                        continue
                    ends = []
                    streams = [engine.instance.complete(job.domain, one) for one in requests]
                    async with aclosing(merged(streams)) as pieces:
                        async for piece in pieces:
                            if isinstance(piece, ChoiceEnd):
                                await self._require_whole_prompt(job, engine, piece)
                                ends.append(piece)
                            begun = True
                            yield piece if isinstance(piece, Delta) else piece.rest
                    if any(request.traced for request in requests):
                        yield Traced(replica.url, [end.trace for end in ends if end.request.traced])
                    yield _total_usage(ends)
                    return
                except ConnectionLostError as error:
                    replica.lose(error)
                    deliveries += not error.never_sent
                except EngineError as error:
                    if error.is_refusal and not begun:
                        message = "The engine refused this request."
                        raise RequestError(message, code=ENGINE_REFUSED) from None
                    _log.error("%s failed a request: %s", replica.url, error)
                    deliveries += 1
                    with suppress(ConnectionLostError):
                        if await replica.check_the_guard():
                            break
                if (begun and job.is_live) or deliveries == _MOST_DELIVERIES:
                    break
        message = "The engine failed during this request. Send it again."
        raise RequestError(message, status=503, code="engine_error")

    @property
    def health(self) -> Health:
        if any(one.engine and one.url not in self._held_back for one in self._replicas):
            return "serving"
        states = {replica.status().state for replica in self._replicas}
        return "starting" if "starting" in states or not states else "refused"

    @property
    def builds(self) -> list[str]:
        return sorted({replica.build for replica in self._replicas if replica.build})

    def hold_back(self, replicas: Collection[str]) -> None:
        self._held_back = frozenset(replicas)

    def status(self) -> RuntimeStatus:
        replicas = list(map(self._status_of, self._replicas))
        causes = dict.fromkeys(replica.cause for replica in replicas if replica.cause)
        cause = "; ".join(causes) if self.health == "refused" else None
        serving = {replica.protection for replica in replicas if replica.state == "serving"}
        protection: Protection = "guarded" if serving == {"guarded"} else "partitioned"
        context = self._context()
        return RuntimeStatus(
            self._config.runtime, self.health, context, cause, replicas, protection, self.builds
        )

    def _status_of(self, replica: Replica) -> ReplicaStatus:
        status = replica.status()
        if status.state == "serving" and replica.url in self._held_back:
            return replace(status, state="refused", cause=_ON_TRIAL, on_trial=True)
        return status

    def scorers(self, url: str) -> list[Scorer]:
        """That replica's, and then the others' in a random order. Raises EngineError."""
        engines = {replica.url: replica.engine for replica in self._replicas}
        scorers = {at: engine.scorer for at, engine in engines.items() if engine and engine.scorer}
        if (own := scorers.pop(url, None)) is None:
            raise EngineError("it is not serving, or cannot score")
        others = [scorer for at, scorer in scorers.items() if at not in self._held_back]
        return [own, *random.sample(others, len(others))]

    def set_tenants(self, tenants: Mapping[str, CachePolicy]) -> None:
        """A purge changes the domain, and with it the salt. Engines have nothing to be told."""

    def wipe(self) -> None:
        """Does nothing, since no upstream engine can erase its cache.

        A quarantine changes every domain instead, and so every salt. It also ends each job that
        is under way.
        """

    def _context(self) -> int:
        engines = filter(None, (replica.engine for replica in self._replicas))
        return min((engine.context for engine in engines), default=self._config.context or 0)

    def _serving_replicas_for(self, job: Job) -> Iterator[tuple[Replica, AdmittedEngine]]:
        """In the same order on every gateway. A replica that goes moves only its own domains."""
        key = job.domain.digest + job.affinity.encode()

        def rank(replica: Replica) -> bytes:
            return hashlib.sha256(key + replica.url.encode()).digest()

        for replica in sorted(self._replicas, key=rank):
            url = replica.url
            is_allowed = job.probe.replica == url if job.probe else url not in self._held_back
            if is_allowed and (engine := replica.engine):
                yield replica, engine

    async def _requests_for(self, job: Job, engine: AdmittedEngine) -> list[ChoiceRequest]:
        """Raises RequestError for a prompt that does not fit."""
        generation = job.generation
        sampling = generation.sampling
        context = self._context()
        room = context - (sampling.max_tokens or context)
        _check_ids(sampling.logit_bias, engine, "logit_bias")
        requests: list[ChoiceRequest] = []
        for prompt in generation.prompts:
            described = None
            if isinstance(prompt, Chat) and not engine.takes_tools:
                described = prompt.output_format if prompt.output_format.tools else None
                prompt = without_tools(prompt)
            estimate = self._counter.estimate(prompt, engine.template_tokens, room)
            scorer = engine.scorer
            traced = scorer is not None and job.check is not CheckTime.NEVER
            # An estimate is too rough to say which band it is in.
            if scorer and estimate and not (traced or scorer.trusts(estimate // 2, estimate * 2)):
                estimate = None
            tokens = estimate or await self._count(job, engine, prompt)
            traced |= scorer is not None and not scorer.trusts(tokens, tokens)
            budget = completion_budget(tokens, sampling.max_tokens, context, param_of(prompt))
            stream = _is_streamed(job, engine, traced=traced)
            if not stream and sampling.top_logprobs is not None:
                # It is read whole, so the engine must stop just past the limit.
                each = generation.choice_count * (1 + sampling.top_logprobs)
                budget = min(budget, MOST_LOGPROBS // each + 1)
            for choice in range(generation.n):
                request = ChoiceRequest(
                    prompt=prompt,
                    sampling=sampling,
                    max_tokens=budget,
                    stream=stream,
                    choice=choice,
                    index=len(requests),
                    prompt_tokens=tokens,
                    described_tools=described,
                    traced=traced,
                )
                requests.append(request)
        return requests

    async def _count(self, job: Job, engine: AdmittedEngine, prompt: Prompt) -> int:
        if isinstance(prompt, list):
            _check_ids(prompt, engine, "prompt")
        if not prompt:
            return 0
        context = self._context()
        tokens = await self._counter.count(engine.instance, prompt, context, job.tenant)
        longest = engine.instance.facts.longest_prompt
        if longest and longest < tokens < context:
            count = f"a prompt may have only {longest}, and this one has {tokens}"
            raise too_long(context, count, param_of(prompt))
        return tokens

    async def _require_whole_prompt(self, job: Job, engine: AdmittedEngine, end: ChoiceEnd) -> None:
        read = end.usage.prompt_tokens
        if _far_short(read, end.request.prompt_tokens):
            # That figure may have been only an estimate.
            tokens = await self._count(job, engine, end.request.prompt)
            if _far_short(read, tokens):
                raise EngineError(f"it read only {read} tokens of {tokens}")

    async def _refuse_what_engines_cannot_take(self, job: Job) -> None:
        sampling = job.generation.sampling
        if sampling.echo:
            message = "`echo` is not supported by this model."
            raise RequestError(message, param="echo", code="unsupported_parameter")
        if sampling.max_tokens == 0:
            message = "`max_tokens` must be at least 1 for this model."
            raise RequestError(message, param="max_tokens")
        # A chat is its request's only prompt.
        if wanted := output_format_of(job.generation.prompts[0]):
            await self._executor.run(job.tenant, partial(_refuse_what_may_kill_an_engine, wanted))


def _is_streamed(job: Job, engine: AdmittedEngine, *, traced: bool) -> bool:
    """If it can be, even for a caller who wants it whole: that shows the work if they leave."""
    if job.is_live:
        return True
    needs_logprobs = traced or job.generation.sampling.top_logprobs is not None
    return engine.instance.adapter.streams_every_logprob or not needs_logprobs


def _total_usage(ends: list[ChoiceEnd]) -> Usage:
    # A prompt is counted once, however many choices it has.
    firsts = [end.usage for end in ends if not end.request.choice]
    return Usage(
        prompt_tokens=sum(usage.prompt_tokens for usage in firsts),
        completion_tokens=sum(end.usage.completion_tokens for end in ends),
        cached_tokens=sum(usage.cached_tokens or 0 for usage in firsts),
        reasoning_tokens=sum(end.usage.reasoning_tokens for end in ends),
    )


def _far_short(read: int, tokens: int) -> bool:
    return read < 0.9 * tokens - MOST_MISCOUNT


def _check_ids(tokens: Mapping[int, float] | list[int], engine: AdmittedEngine, param: str) -> None:
    if tokens and engine.vocabulary is None:
        message = f"Token ids in `{param}` are not supported: this model's vocabulary is not known."
        raise RequestError(message, param=param, code="unsupported_parameter")
    check_token_ids(tokens, engine.vocabulary or 0, param)


def _refuse_what_may_kill_an_engine(wanted: OutputFormat) -> None:
    """A long chain of `$ref`s overflows a grammar compiler's stack, so ours tries it first."""
    lark = lark_for(wanted, TAGGED, Thinking.NEVER)
    doubtful = lark.count('"$ref"') > _MOST_UNTRIED_REFERENCES or "patternProperties" in lark
    if doubtful and not is_safe_to_compile(lark):
        raise unenforceable(wanted, TOO_HEAVY)


def _key_of(config: UpstreamConfig) -> str | None:
    if config.api_key_env is None:
        return None
    key = os.environ.get(config.api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        # Its value is not shown, in case it is the key itself.
        raise SetupError(f"the variable that api_key_env names for {config.urls[0]} holds no key")
    return key
