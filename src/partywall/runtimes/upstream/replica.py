"""Replica owns the admission of one engine, or of one of its data-parallel ranks.

It gets a tenant's prompt only while its worker is up, and in the same run that passed admission.
A worker that has once been guarded is never admitted without its guard. Half of a split is
admitted together with a partner, and may then be paired with any other that has been admitted.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from partywall.config import UpstreamConfig
from partywall.errors import RequestError, describe_without_content
from partywall.runtimes.events import Protection, Shape
from partywall.runtimes.pooling_params import EncoderTask
from partywall.runtimes.protocol import OnViolation, ReplicaStatus, Violation, build_name
from partywall.runtimes.upstream.admission import (
    Admission,
    AdmittedEngine,
    Findings,
    UnprovenError,
    context_of,
    wants_scores,
)
from partywall.runtimes.upstream.attestation import Attestation, GuardReport, why_absent
from partywall.runtimes.upstream.encoders.encoder_admission import EncoderAdmission
from partywall.runtimes.upstream.encoders.encoder_dialects import TO_NAME_THE_TASK
from partywall.runtimes.upstream.encoders.encoder_planner import LocalTokenizer
from partywall.runtimes.upstream.encoders.remote_encoder import EncoderLink, RemoteEncoder
from partywall.runtimes.upstream.engine_client import ConnectionLostError, EngineError
from partywall.runtimes.upstream.engine_instance import EngineInstance, paired
from partywall.runtimes.upstream.engines.engine_adapter import RefusalError
from partywall.runtimes.upstream.replica_lease import LeaseStore, ReplicaLease
from partywall.runtimes.upstream.scorer import Scorer
from partywall.runtimes.upstream.shared_admission import (
    SECONDS_AFTER_A_REFUSAL,
    AdmissionStore,
    SharedAdmission,
)
from partywall.runtimes.upstream.slots import Slots
from partywall.runtimes.upstream.token_counter import TokenCounter
from partywall.runtimes.upstream.worker import EngineRun, Worker
from partywall.supervisor import Supervisor, cancel_and_wait

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_AFTER_A_FAILED_CONTROL = 5
_SECONDS_AFTER_AN_ERROR = 0.5
_SECONDS_FOR_A_LEASE = 10
_RESTARTED = "it has restarted, and is being tested again"
_UNGUARDED_ENCODER = "the guard does not cover an encoder"
_log = logging.getLogger(__name__)


class Partners(Protocol):
    """The other half of a split."""

    def to_test_with(self, replica: "Replica", failures: int) -> "Replica | None":
        """None if it is too early to choose. Raises UnprovenError if there is none."""

    def to_probe_with(self, replica: "Replica") -> "Replica | None":
        """One that has been admitted."""


@dataclass(frozen=True)
class ReplicaParts:
    """What all of a model's replicas share."""

    config: UpstreamConfig
    counter: TokenCounter
    leases: LeaseStore
    admissions: AdmissionStore | None
    tasks: Supervisor
    on_violation: OnViolation
    encoder_tokenizer: LocalTokenizer | None = None


class Replica:
    def __init__(
        self, worker: Worker, rank: int | None, parts: ReplicaParts, partners: Partners
    ) -> None:
        self.worker = worker
        self.rank = rank
        self.url = worker.url if rank is None else f"{worker.url}#rank={rank}"
        self.build: str | None = None  # of the engine that was last admitted
        self.under_way = 0  # choices of tenants' requests
        self._parts = parts
        self._partners = partners
        self._shared = SharedAdmission(parts.admissions)
        self._run: EngineRun | None = None  # that the rest of these are about
        self._admitted: AdmittedEngine | None = None
        self._guard: GuardReport | None = None  # the latest, if the admitted engine is guarded
        self._cause: str | None = None
        self._failures = 0
        self._admitted_at = 0.0
        self._retry_at = 0.0
        self._renewing: list[asyncio.Task[None]] = []
        self._admitting = parts.tasks.start(f"admission of {self.url}", self._keep_admitted)

    @property
    def engine(self) -> AdmittedEngine | None:
        """None unless it may be given a tenant's request now."""
        if (engine := self._current()) is None or not self.worker.is_up:
            return None
        slots = engine.instance.slots
        return None if slots and not slots.lease.may_send else engine

    @property
    def protection(self) -> Protection:
        return "guarded" if self._guard else "partitioned"

    @property
    def is_starting(self) -> bool:
        return not (self._admitted or self._cause or self.worker.cause)

    @property
    def may_be_tested(self) -> bool:
        """By what it says of itself."""
        if not (self.worker.is_up and self.worker.run):
            return False
        with suppress(RefusalError):
            return bool(self._context_of(self.worker.run))
        return False

    def status(self) -> ReplicaStatus:
        worker = self.worker
        role = None if worker.role == "whole" else worker.role
        if (engine := self._current()) is None:
            cause = worker.cause or self._cause or (_RESTARTED if self._admitted else None)
            return ReplicaStatus(
                self.url, "refused" if cause else "starting", cause, [], True, 0, role=role
            )
        warnings = list(self._warnings_for(engine))
        slots = engine.instance.slots
        reuses = slots is None or slots.lease.tenure is not None
        if not reuses:
            warnings.append("nothing is reused from its cache while another gateway may use it")
        return ReplicaStatus(
            url=self.url,
            state="serving" if worker.is_up else "refused",
            cause=worker.cause,
            warnings=warnings,
            reuses=reuses,
            started=engine.instance.facts.started or self._admitted_at,
            protection=self.protection,
            guard=self._guard.version if self._guard else None,
            noise=round(engine.scorer.noise, 4) if engine.scorer else None,
            cache_block=engine.instance.facts.cache_block,
            admitted_by=engine.findings.gateway,
            role=role,
            can_be_guarded=self._can_be_guarded(engine),
        )

    def ready_to_probe(self) -> "list[Replica]":
        """Itself, in order with a partner if it needs one. Nothing unless all are serving."""
        if self.engine is None:
            return []
        if self.worker.role == "whole":
            return [self]
        if (partner := self._partners.to_probe_with(self)) is None:
            return []
        return [self, partner] if self.worker.role == "decode" else [partner, self]

    def stop(self) -> Sequence[asyncio.Task[None]]:
        """Returns the tasks that it has cancelled."""
        self._forget_the_run()
        for task in (tasks := [self._admitting, *self._renewing]):
            task.cancel()
        return tasks

    def _current(self) -> AdmittedEngine | None:
        return self._admitted if self._run is self.worker.run else None

    def _can_be_guarded(self, engine: AdmittedEngine) -> bool:
        return bool(self.worker.adapter.to_guard) and not engine.encoder

    def _warnings_for(self, engine: AdmittedEngine) -> tuple[str, ...]:
        facts = engine.instance.facts
        problem = engine.findings.unguarded.get(self.url)
        unguarded = (problem, *facts.warnings_if_unguarded) if problem else ()
        unguarded = unguarded if self._can_be_guarded(engine) else ()
        tested = engine.findings.warnings
        return (*self.worker.verdict.warnings, *facts.warnings, *tested, *unguarded)

    async def _keep_admitted(self) -> None:
        while True:
            try:
                await self._check()
            except EngineError as error:
                # Its other ranks may be serving. If it is frozen, its worker will find that.
                if isinstance(error, ConnectionLostError) and not error.timed_out:
                    self.worker.lose(error)
                self._fail(f"its test failed: {error}", _SECONDS_AFTER_AN_ERROR)
            except UnprovenError as error:
                self._fail(str(error), _SECONDS_AFTER_A_FAILED_CONTROL)
            except (RefusalError, RequestError) as error:
                self._fail(str(error), self._seconds_after_a_refusal())
            except Exception as error:
                cause = f"admission failed: {describe_without_content(error)}"
                self._fail(cause, SECONDS_AFTER_A_REFUSAL)
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    def _seconds_after_a_refusal(self) -> float:
        """In a split, it may have been the partner's fault. The store spares the same pair."""
        is_whole = self.worker.role == "whole"
        return SECONDS_AFTER_A_REFUSAL if is_whole else _SECONDS_AFTER_A_FAILED_CONTROL

    async def _check(self) -> None:
        if (run := self.worker.run) is not self._run:
            self._cause = _RESTARTED if self._admitted else self._cause
            self._forget_the_run()
            self._run = run
            self._failures = 0
            self._retry_at = 0.0
        if run is None or not self.worker.is_up:
            return
        if self._admitted is None:
            if time.monotonic() >= self._retry_at:
                await self._admit_or_explain(run)
            return
        instance = self._admitted.instance
        if (slots := instance.slots) and not slots.proven and slots.lease.tenure is not None:
            with suppress(UnprovenError):
                await Admission(instance, self._parts.counter, None).check_only_the_cache()

    async def _admit_or_explain(self, run: EngineRun) -> None:
        try:
            await self._admit(run)
        except RefusalError as error:
            generates = self._parts.config.task == "generate" and self.worker.role == "whole"
            if generates and await self.worker.dialect.serves_an_encoder(run.model):
                raise type(error)(f"{error}; {TO_NAME_THE_TASK}") from None
            raise

    async def _admit(self, run: EngineRun) -> None:
        config = self._parts.config
        self._context_of(run)
        members = {self: run}
        if self.worker.role != "whole":
            partner = self._partners.to_test_with(self, self._failures)
            if not (partner and partner.worker.run):
                return
            members[partner] = partner.worker.run
        # Both halves name a pair alike, so that one test admits the two.
        members = dict(sorted(members.items(), key=lambda member: member[0].worker.role))
        slots = Slots(run.facts.slots, await self._take_a_lease(run)) if run.facts.slots else None
        instances = {one: one._instance_of(its, slots) for one, its in members.items()}
        settings = (config.context, config.tokenizer, config.require_guard, config.replay == "hold")
        findings = await self._shared.findings(
            (
                [(one.url, one.worker.role, its.model) for one, its in members.items()],
                (*settings, config.task, wants_scores(config.replay, type(self.worker.adapter))),
            ),
            [its.identity for its in members.values()],
            partial(self._test, instances),
        )
        await self._adopt(findings, instances[self], run)

    def _context_of(self, run: EngineRun) -> int:
        is_split = self.worker.role != "whole"
        return context_of(run.facts, self._parts.config.context, is_split=is_split)

    def _instance_of(self, run: EngineRun, slots: Slots | None) -> EngineInstance:
        adapter = self.worker.adapter
        return EngineInstance(adapter, run.identity, run.model, run.facts, slots, self.rank)

    async def _test(self, instances: "dict[Replica, EngineInstance]") -> Findings:
        """Given the one that replies, and then any prefill worker."""
        config = self._parts.config
        whole = paired(*instances.values())
        if config.task != "generate":
            return await self._test_an_encoder(whole, config.task)
        attestations = {}
        for one, instance in instances.items():
            tested = instance if one.worker.role == "prefill" else whole
            attestations[one] = Attestation(tested, one.worker.read_guard)
            one._require_any_guard(await attestations[one].begin(), named=one is not self)
        try:
            admission = Admission(whole, self._parts.counter, config.context)
            findings = await admission.run(config.replay)
        finally:
            # A violation would explain any probe that failed.
            for attestation in attestations.values():
                await attestation.require_no_violation()
        for instance in instances.values():
            await _require_the_same_run(instance)
        findings.unguarded = {one.url: a.problem for one, a in attestations.items() if a.problem}
        return findings

    async def _test_an_encoder(self, instance: EngineInstance, task: EncoderTask) -> Findings:
        admission = EncoderAdmission(self._link_to(instance), task, self._parts.config.context)
        findings = await admission.run()
        await _require_the_same_run(instance)
        findings.unguarded = {self.url: _UNGUARDED_ENCODER}
        return findings

    def _link_to(self, instance: EngineInstance) -> EncoderLink:
        return EncoderLink(instance, self.worker.dialect, self._parts.encoder_tokenizer)

    def _require_any_guard(self, problem: str | None, *, named: bool = False) -> None:
        if problem and (self._parts.config.require_guard or self.worker.has_been_guarded):
            is_required = self._parts.config.require_guard
            why = "require_guard is set" if is_required else "it was guarded before"
            raise UnprovenError(f"{f'at {self.url}, ' * named}{why}, and {problem}")

    async def _adopt(self, findings: Findings, instance: EngineInstance, run: EngineRun) -> None:
        """They may be another gateway's, and old. So the guard must still be as they say."""
        problem = findings.unguarded.get(self.url)
        report = None if problem else await self.worker.read_guard()
        guard = report and report.of(instance)
        try:
            self._require_any_guard(problem)
            if not problem and why_absent(guard, ""):
                raise UnprovenError("its guard has changed, so it is being tested again")
        except UnprovenError:
            self._shared.distrust()
            raise
        if run is not self.worker.run:
            return
        scorer = None
        if findings.noise is not None:
            scorer = Scorer(instance, findings.context, findings.noise, self._instance_to_probe)
        encoder = None
        if findings.encoder:
            link = self._link_to(instance)
            encoder = RemoteEncoder(link, findings.encoder, findings.context, findings.vocabulary)
        self._admitted = AdmittedEngine(instance, findings, scorer, encoder)
        self._admitted_at = time.time()
        self._cause = None
        self._guard = guard
        if guard:
            self.worker.has_been_guarded = True
            self.worker.guard_readers.add(self._read_guard)
        self.build = build_name(self._parts.config.runtime, run.facts.version, run.model)
        for warning in self._warnings_for(self._admitted):
            _log.warning("%s: %s", self.url, warning)

    def _instance_to_probe(self) -> EngineInstance:
        if not (members := self.ready_to_probe()):
            raise EngineError("it is not serving, or has no partner that is")
        return paired(*(engine.instance for one in members if (engine := one.engine)))

    def _read_guard(self, report: GuardReport | None) -> bool:
        if not ((earlier := self._guard) and (engine := self._current())):
            return False
        report = report and report.of(engine.instance)
        if report and report.continues(earlier):
            self._guard = report
        else:
            self._fail("its guard has changed, so it is being tested again", 0)
        if latest := report and report.violation_since(earlier):
            summary = f"A request failed the guard's {latest.kind} check."
            self._parts.on_violation(Violation(summary, self.url, Shape(latest.prompt_tokens)))
        return latest is not None

    async def _take_a_lease(self, run: EngineRun) -> ReplicaLease:
        await cancel_and_wait(*self._renewing)
        # Gateways may know one replica by different URLs.
        lease = ReplicaLease(self._parts.leases, run.identity or self.url)
        self._renewing = [self._parts.tasks.start(f"lease on {self.url}", lease.keep)]
        for _ in range(10 * _SECONDS_FOR_A_LEASE):
            if lease.may_send:
                return lease
            await asyncio.sleep(0.1)
        raise UnprovenError("no lease on its slots could be had from the database")

    def _forget_the_run(self) -> None:
        self._admitted = None
        self._guard = None
        self.worker.guard_readers.discard(self._read_guard)

    def _fail(self, cause: str, seconds_until_retry: float) -> None:
        if self._admitted:
            self._shared.distrust()
        self._forget_the_run()
        self._failures += 1
        self._retry_at = time.monotonic() + seconds_until_retry
        if cause != self._cause:
            _log.error("%s is not serving: %s", self.url, cause)
        self._cause = cause


async def _require_the_same_run(instance: EngineInstance) -> None:
    if await instance.adapter.identity() != instance.identity:
        raise UnprovenError("it restarted during its test")
