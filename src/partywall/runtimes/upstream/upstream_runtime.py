"""UpstreamRuntime runs each job on the replica that its domain hashes to, or on a pair in a split.

A live stream moves to another replica only before its first delta. A prompt that is too long is
never sent, and a reply to a prompt that the engine cut short is never finished.
"""

import logging
import os
import random
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, closing
from dataclasses import replace
from pkgutil import resolve_name

from partywall.config import KnownBad, UpstreamConfig
from partywall.errors import RequestError, SetupError
from partywall.registry import ENGINES
from partywall.runtimes.events import (
    Delta,
    Events,
    PromptCounted,
    Protection,
    SentTo,
    Traced,
    Usage,
)
from partywall.runtimes.in_flight import InFlight
from partywall.runtimes.job import CheckTime, Job
from partywall.runtimes.pooling_limits import MOST_INPUTS_PER_TENANT, packed
from partywall.runtimes.protocol import (
    CachePolicy,
    Health,
    OnViolation,
    ReplicaStatus,
    RuntimeStatus,
)
from partywall.runtimes.tenant_executor import TenantExecutor
from partywall.runtimes.upstream.admission import wants_scores
from partywall.runtimes.upstream.encoders.encoder_planner import LocalTokenizer
from partywall.runtimes.upstream.encoders.remote_encoder import RemoteEncoder
from partywall.runtimes.upstream.engine_client import ConnectionLostError, EngineError
from partywall.runtimes.upstream.engine_instance import ChoiceEnd
from partywall.runtimes.upstream.engine_limits import explain, is_busy, is_the_requests_fault
from partywall.runtimes.upstream.merging import merged
from partywall.runtimes.upstream.placement import Placement
from partywall.runtimes.upstream.replica import Replica, ReplicaParts
from partywall.runtimes.upstream.replica_lease import LeaseStore
from partywall.runtimes.upstream.replica_set import ReplicaSet
from partywall.runtimes.upstream.request_planner import RequestPlanner
from partywall.runtimes.upstream.scorer import Scorer
from partywall.runtimes.upstream.shared_admission import AdmissionStore
from partywall.runtimes.upstream.token_counter import TokenCounter
from partywall.supervisor import Supervisor

# A request that kills one engine must not be shown to them all.
_MOST_DELIVERIES = 2
_LISTS_OF_URLS = {"urls", "prefill_urls", "draining"}
_ON_TRIAL = "it was down during a restore, and gets only probes until it passes them"
_log = logging.getLogger(__name__)


class UpstreamRuntime:
    def __init__(
        self,
        config: UpstreamConfig,
        leases: LeaseStore,
        admissions: AdmissionStore | None = None,
        known_bad: Sequence[KnownBad] = (),
    ) -> None:
        self._config = config
        self._known_bad = known_bad
        self._stores = (leases, admissions)
        executor = TenantExecutor(share=1)  # the engines do not need this machine's cores
        generates = config.task == "generate"
        self._counter = TokenCounter(config.tokenizer if generates else None, executor)
        self._encoder_tokenizer = None
        if config.tokenizer and not generates:
            self._encoder_tokenizer = LocalTokenizer(config.tokenizer, executor)
        self._planner = RequestPlanner(self._counter, executor)
        self._replicas = ReplicaSet(config, _key_of(config))
        self._in_flight = InFlight() if generates else InFlight(MOST_INPUTS_PER_TENANT, "inputs")
        self.rescores = wants_scores(config.replay, resolve_name(ENGINES[config.runtime]))

    @asynccontextmanager
    async def running(self, tasks: Supervisor, on_violation: OnViolation) -> AsyncIterator[None]:
        parts = ReplicaParts(
            self._config, self._counter, *self._stores, tasks, on_violation, self._encoder_tokenizer
        )
        try:
            self._replicas.parts = parts
            self._replicas.configure(self._config, self._known_bad)
            yield
        finally:
            await self._replicas.close()

    def can_become(self, config: UpstreamConfig) -> bool:
        """Whether its replicas' admissions would still hold."""
        now, then = (
            one.model_dump(exclude={*_LISTS_OF_URLS, "fallback"}) for one in (self._config, config)
        )
        return now == then and bool(self._config.prefill_urls) == bool(config.prefill_urls)

    def reconfigure(self, config: UpstreamConfig, known_bad: Sequence[KnownBad] = ()) -> None:
        """Only for a config that it can become."""
        self._config = config
        self._known_bad = known_bad
        self._replicas.configure(config, known_bad)

    async def generate(self, job: Job) -> Events:
        if not job.generation.pooling:
            await self._planner.refuse_what_engines_cannot_take(job)
        run_on = self._encode_on if job.generation.pooling else self._generate_on
        begun = False
        deliveries = 0
        message = "The engine failed during this request. Send it again."
        failure = RequestError(message, status=503, code="engine_error")
        with self._in_flight.counting(job.tenant, job.generation.choice_count):
            for replicas in self._replicas.choices_for(job):
                with closing(Placement(replicas, job.generation.choice_count)) as placement:
                    try:
                        async with aclosing(run_on(placement, job)) as events:
                            async for event in events:
                                begun = begun or isinstance(event, Delta)
                                yield event
                                if isinstance(event, Usage):
                                    return
                    except ConnectionLostError as error:
                        placement.lose(error)
                        deliveries += not error.never_sent
                    except EngineError as error:
                        if is_busy(error) and not begun:
                            failure = explain(error, job)
                            continue
                        if is_the_requests_fault(error) and not begun:
                            raise explain(error, job) from None
                        _log.error("%s failed a request: %s", placement, error)
                        deliveries += 1
                        if await placement.check_the_guards():
                            break
                if (begun and job.is_live) or deliveries == _MOST_DELIVERIES:
                    break
        raise failure

    async def _generate_on(self, placement: Placement, job: Job) -> Events:
        """Ends with no usage if nothing was sent, because an engine may have restarted."""
        engine = placement.engine
        context = self._context()
        if job.generation.only_counts:
            for replica in () if self._counter.is_local else placement.replicas:
                yield SentTo(replica.url, replica.protection)
            yield PromptCounted(0)
            yield Usage(counted_tokens=await self._planner.count_only(job, engine))
            return
        # What the gateway can refuse by itself, no engine sees.
        if self._counter.is_local:
            requests = await self._planner.requests_for(job, engine, context)
        for replica in placement.replicas:
            yield SentTo(replica.url, replica.protection)
        if not self._counter.is_local:
            requests = await self._planner.requests_for(job, engine, context)
        yield PromptCounted(sum(one.prompt_tokens for one in requests if not one.choice))
        if not placement.is_still_admitted:
            return
        ends = []
        streams = [engine.instance.complete(job.domain, one) for one in requests]
        async with aclosing(merged(streams)) as pieces:
            async for piece in pieces:
                if isinstance(piece, ChoiceEnd):
                    await self._planner.require_whole_prompt(job, engine, context, piece)
                    ends.append(piece)
                delta = piece if isinstance(piece, Delta) else piece.rest
                placement.note_a_prefill(delta.index)
                yield delta
        if any(request.traced for request in requests):
            yield Traced(placement.to_score.url, [end.trace for end in ends if end.request.traced])
        yield _total_usage(ends)

    async def _encode_on(self, placement: Placement, job: Job) -> Events:
        """As `_generate_on`, for an encoder."""
        (replica,) = placement.replicas
        params = job.generation.pooling
        assert params is not None
        assert placement.engine.encoder is not None
        encoder = replace(placement.engine.encoder, context=self._context())
        yield SentTo(replica.url, replica.protection)
        inputs = await encoder.plan(job.tenant, job.generation)
        yield PromptCounted(sum(one.tokens for one in inputs))
        if not placement.is_still_admitted:
            return
        rows, tokens = await encoder.run(job.domain, inputs, params)
        if not placement.is_still_admitted:  # a later batch may have gone to another run
            return
        for index, row in enumerate(rows):
            yield Delta(index, finish="stop", pooled=packed(row))
        if job.check is not CheckTime.NEVER:
            yield Traced(replica.url, ())
        yield Usage(tokens)

    def encoder_at(self, url: str) -> RemoteEncoder:
        """Raises EngineError."""
        for replica in self._replicas.everyone():
            if replica.url == url and replica.engine and replica.engine.encoder:
                return replace(replica.engine.encoder, context=self._context())
        raise EngineError("it is not serving")

    @property
    def health(self) -> Health:
        replicas = self._replicas
        missing = [role for role in replicas.roles if not replicas.open_to_tenants(role)]
        if not missing:
            return "serving"
        awaited = all(map(replicas.awaits_a_newcomer, missing))
        return "starting" if awaited or replicas.parts is None else "refused"

    @property
    def builds(self) -> list[str]:
        return sorted({replica.build for replica, _ in self._replicas.listed() if replica.build})

    def hold_back(self, replicas: Collection[str]) -> None:
        self._replicas.held_back = frozenset(replicas)

    def drain(self, engines: Collection[str]) -> None:
        self._replicas.drained_by_hand = frozenset(engines)

    def status(self) -> RuntimeStatus:
        replicas = [self._status_of(*one) for one in self._replicas.listed()]
        causes = dict.fromkeys(_cause_of(replica) for replica in replicas)
        cause = "; ".join(filter(None, causes)) if (health := self.health) == "refused" else None
        serving = {replica.protection for replica in replicas if replica.state == "serving"}
        protection: Protection = "guarded" if serving == {"guarded"} else "partitioned"
        return RuntimeStatus(
            self._config.runtime, health, self._context(), cause, replicas, protection, self.builds
        )

    def _status_of(self, replica: Replica, is_draining: bool) -> ReplicaStatus:
        status = replace(replica.status(), draining=is_draining, under_way=replica.under_way)
        if status.state == "serving" and self._replicas.is_held_back(replica):
            return replace(status, state="refused", cause=_ON_TRIAL, on_trial=True)
        return status

    def scorers(self, url: str) -> list[Scorer]:
        """That replica's, and then the others' in a random order. Raises EngineError."""
        replicas = self._replicas
        engines = {replica: replica.engine for replica in replicas.everyone()}
        scorers = {
            one: engine.scorer for one, engine in engines.items() if engine and engine.scorer
        }
        if not (own := [scorer for one, scorer in scorers.items() if one.url == url]):
            raise EngineError("it is not serving, or cannot score")
        available = [one for role in replicas.roles for one in replicas.open_to_tenants(role)]
        others = [scorer for one, scorer in scorers.items() if one in available and one.url != url]
        return [own[0], *random.sample(others, len(others))]

    def set_tenants(self, tenants: Mapping[str, CachePolicy]) -> None:
        """A purge changes the domain, and with it the salt. Engines have nothing to be told."""

    def wipe(self) -> None:
        """Does nothing, since no upstream engine can erase its cache.

        A quarantine changes every domain instead, and so every salt. It also ends each job that
        is under way.
        """

    def _context(self) -> int:
        engines = filter(None, (replica.engine for replica, _ in self._replicas.listed()))
        return min((one.findings.context for one in engines), default=self._config.context or 0)


def _cause_of(replica: ReplicaStatus) -> str | None:
    cause = replica.cause or ("it is draining" if replica.draining else None)
    return f"{replica.role}: {cause}" if cause and replica.role else cause


def _total_usage(ends: list[ChoiceEnd]) -> Usage:
    # A prompt is counted once, however many choices it has.
    firsts = [end.usage for end in ends if not end.request.choice]
    return Usage(
        prompt_tokens=sum(usage.prompt_tokens for usage in firsts),
        completion_tokens=sum(end.usage.completion_tokens for end in ends),
        # More than the prompt has would make its cost negative.
        cached_tokens=sum(min(one.cached_tokens or 0, one.prompt_tokens) for one in firsts),
        reasoning_tokens=sum(end.usage.reasoning_tokens for end in ends),
    )


def _key_of(config: UpstreamConfig) -> str | None:
    if config.api_key_env is None:
        return None
    key = os.environ.get(config.api_key_env, "").strip()
    if not (key and key.isascii() and key.isprintable()):
        # Its value is not shown, in case it is the key itself.
        raise SetupError(f"the variable that api_key_env names for {config.urls[0]} holds no key")
    return key
