"""Replica owns the health of one URL: it admits the engine there, watches it, and drains it.

An engine gets a tenant's prompt only while it is the same instance that passed admission. A
replica that has once been guarded is never admitted without its guard.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace
from pkgutil import resolve_name

from partywall.config import UpstreamConfig
from partywall.errors import RequestError, describe_without_content
from partywall.registry import ENGINES
from partywall.runtimes.events import Shape
from partywall.runtimes.protocol import Health, OnViolation, ReplicaStatus, Violation, build_name
from partywall.runtimes.upstream.admission import Admission, AdmittedEngine, UnprovenError
from partywall.runtimes.upstream.attestation import (
    GuardReport,
    read_report,
    why_absent,
    why_unproven,
)
from partywall.runtimes.upstream.engine_client import ConnectionLostError, EngineClient, EngineError
from partywall.runtimes.upstream.engine_instance import EngineInstance
from partywall.runtimes.upstream.engines.engine_adapter import EngineAdapter, RefusalError
from partywall.runtimes.upstream.replica_lease import LeaseStore, ReplicaLease
from partywall.runtimes.upstream.slots import Slots
from partywall.runtimes.upstream.token_counter import TokenCounter
from partywall.supervisor import Supervisor, cancel_and_wait

_SECONDS_BETWEEN_CHECKS = 0.5
# A request of ours that the guard stops has it read at once. This is for anyone else's.
_SECONDS_BETWEEN_GUARD_REPORTS = 2
# Until an engine that has not restarted gets another test.
_SECONDS_AFTER_A_REFUSAL = 120
_SECONDS_AFTER_A_FAILED_CONTROL = 5
_SECONDS_FOR_A_LEASE = 10
# An engine that is only overloaded may fail a check or two, and still finish its requests.
_SECONDS_UNHEALTHY = 30
# SGLang says who it is, and a guard reports, only between steps. One tenant's step can be long.
_SECONDS_IN_ONE_STEP = 300
_log = logging.getLogger(__name__)


class Replica:
    def __init__(
        self,
        url: str,
        config: UpstreamConfig,
        key: str | None,
        counter: TokenCounter,
        leases: LeaseStore,
        tasks: Supervisor,
        on_violation: OnViolation,
    ) -> None:
        self.url = url
        self.build: str | None = None  # of the engine that was last admitted
        self._config = config
        self._counter = counter
        self._leases = leases
        self._tasks = tasks
        self._on_violation = on_violation
        self._guard: GuardReport | None = None  # the latest, if the admitted engine is guarded
        self._guard_read_at = 0.0
        self._reading_the_guard = asyncio.Lock()
        self._has_been_guarded = False
        adapter: type[EngineAdapter] = resolve_name(ENGINES[config.runtime])
        self._adapter = adapter(EngineClient(url, key, keep_alive=adapter.keep_alive))
        self._health: Health = "starting"
        self._cause: str | None = None
        self._admitted: AdmittedEngine | None = None
        self._identity: str | None = None
        self._identified_at = 0.0
        self._admitted_at = 0.0
        self._healthy_at = time.monotonic()
        self._answered_at = 0.0
        self._retry_at = 0.0
        self._was_lost = False
        self._renewing: list[asyncio.Task[None]] = []
        self._watching = tasks.start(f"health of {url}", self._watch)

    @property
    def engine(self) -> AdmittedEngine | None:
        """None unless it may be given a tenant's request now."""
        if self._health != "serving" or self._admitted is None:
            return None
        slots = self._admitted.instance.slots
        return None if slots and not slots.lease.may_send else self._admitted

    def status(self) -> ReplicaStatus:
        if (engine := self._admitted) is None:
            return ReplicaStatus(self.url, self._health, self._cause, [], reuses=True, started=0)
        warnings = list(engine.warnings)
        slots = engine.instance.slots
        reuses = slots is None or slots.lease.tenure is not None
        if not reuses:
            warnings.append("nothing is reused from its cache while another gateway may use it")
        return ReplicaStatus(
            url=self.url,
            state=self._health,
            cause=self._cause,
            warnings=warnings,
            reuses=reuses,
            started=engine.instance.facts.started or self._admitted_at,
            protection="guarded" if self._guard else "partitioned",
            guard=self._guard.version if self._guard else None,
            noise=round(engine.scorer.noise, 4) if engine.scorer else None,
        )

    async def check_the_guard(self) -> bool:
        """Reports any new violation, and returns whether it did. Raises ConnectionLostError."""
        async with self._reading_the_guard:
            if (earlier := self._guard) is None:
                return False
            report = await read_report(self._adapter.client)
            self._guard_read_at = time.monotonic()
            if self._guard is not earlier:  # another run of the engine has been admitted since
                return False
            if report and report.continues(earlier):
                self._guard = report
            else:
                self._fail_admission("its guard has changed, so it is being tested again", 0)
            if latest := report and report.violation_since(earlier):
                summary = f"A request failed the guard's {latest.kind} check."
                self._on_violation(Violation(summary, self.url, Shape(latest.prompt_tokens)))
            return latest is not None

    def lose(self, error: EngineError) -> None:
        """It is drained until it answers again, and tested again if it may have restarted."""
        self._was_lost = True
        denied = error.status in (401, 403)
        self._stop_serving(
            f"{error}; check api_key_env" if denied else f"it cannot be used: {error}"
        )

    async def close(self) -> None:
        await cancel_and_wait(self._watching, *self._renewing)
        await self._adapter.client.close()

    async def _watch(self) -> None:
        while True:
            try:
                await self._check()
            except EngineError as error:
                self.lose(error)
                if self._is_frozen(error):
                    await self._adapter.client.give_up()
            except UnprovenError as error:
                self._fail_admission(str(error), _SECONDS_AFTER_A_FAILED_CONTROL)
            except (RefusalError, RequestError) as error:
                self._fail_admission(str(error), _SECONDS_AFTER_A_REFUSAL)
            except Exception as error:
                cause = f"admission failed: {describe_without_content(error)}"
                self._fail_admission(cause, _SECONDS_AFTER_A_REFUSAL)
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)

    def _is_frozen(self, error: EngineError) -> bool:
        """One that refuses connections may be draining, and will end its requests itself."""
        if isinstance(error, ConnectionLostError):
            return error.timed_out
        return time.monotonic() > self._healthy_at + _SECONDS_UNHEALTHY

    async def _check(self) -> None:
        await self._adapter.client.check_health(self._adapter.health_route)
        self._healthy_at = time.monotonic()
        try:
            await self._check_the_instance()
            self._answered_at = time.monotonic()
        except ConnectionLostError as error:
            # A restart would have broken the connection. So it is the same instance, and busy.
            is_busy = error.timed_out and not error.never_sent and self._health == "serving"
            if not is_busy or time.monotonic() > self._answered_at + _SECONDS_IN_ONE_STEP:
                raise

    async def _check_the_instance(self) -> None:
        await self._notice_a_restart()
        if self._admitted is None:
            if time.monotonic() >= self._retry_at:
                await self._admit()
            return
        instance = self._admitted.instance
        is_due = self._guard_read_at + _SECONDS_BETWEEN_GUARD_REPORTS <= time.monotonic()
        if is_due or self._health != "serving":
            await self.check_the_guard()
        if self._admitted and not self._was_lost:
            self._serve()
        if (slots := instance.slots) and not slots.proven and slots.lease.tenure is not None:
            with suppress(UnprovenError):
                await Admission(instance, self._counter, None).check_only_the_cache()

    async def _notice_a_restart(self) -> None:
        was_lost = self._was_lost
        due = self._identified_at + self._adapter.seconds_between_identities <= time.monotonic()
        if not (due or was_lost):
            return
        self._was_lost = False
        identity = await self._adapter.identity()
        self._identified_at = time.monotonic()
        if identity != self._identity or (was_lost and not (identity and self._admitted)):
            self._identity = identity
            self._admitted = None
            self._guard = None
            self._retry_at = 0.0

    async def _admit(self) -> None:
        if self._health == "serving":
            self._stop_serving("it has restarted, and is being tested again")
        listing = await self._adapter.find_model(self._config.upstream_model)
        facts = await self._adapter.inspect(listing)
        slots = Slots(facts.slots, await self._take_a_lease()) if facts.slots else None
        instance = EngineInstance(self._adapter, self._identity, listing["id"], facts, slots)
        admitted, guard = await self._test(instance)
        if await self._adapter.identity() != instance.identity:
            raise UnprovenError("it restarted during its test")
        self._admitted = admitted
        self._admitted_at = time.time()
        self.build = build_name(self._config.runtime, facts.version, instance.model)
        self._guard = guard
        self._has_been_guarded |= guard is not None
        self._serve()
        for warning in admitted.warnings:
            _log.warning("%s: %s", self.url, warning)

    async def _test(self, instance: EngineInstance) -> tuple[AdmittedEngine, GuardReport | None]:
        """With the guard's report from before the test, if it is guarded."""
        cure = self._adapter.to_guard
        report = await read_report(self._adapter.client) if cure else None
        problem = why_absent(report, cure or "there is one only for SGLang and vLLM")
        if report and not problem:
            problem = await why_unproven(instance, report)
        if problem and (self._config.require_guard or self._has_been_guarded):
            why = "require_guard is set" if self._config.require_guard else "it was guarded before"
            raise UnprovenError(f"{why}, and {problem}")
        guard = None if problem else report
        admission = Admission(instance, self._counter, self._config.context)
        try:
            admitted = await admission.run(self._config.replay)
        finally:
            # It would explain any probe that failed.
            after = guard and await read_report(self._adapter.client)
            if guard and after and (latest := after.violation_since(guard)):
                failed = f"a request failed its guard's {latest.kind} check"
                raise RefusalError(f"{failed}; replace this engine")
        if problem and cure:
            return replace(admitted, warnings=(*admitted.warnings, problem)), None
        return admitted, guard

    async def _take_a_lease(self) -> ReplicaLease:
        await cancel_and_wait(*self._renewing)
        # Gateways may know one replica by different URLs.
        lease = ReplicaLease(self._leases, self._identity or self.url)
        self._renewing = [self._tasks.start(f"lease on {self.url}", lease.keep)]
        for _ in range(10 * _SECONDS_FOR_A_LEASE):
            if lease.may_send:
                return lease
            await asyncio.sleep(0.1)
        raise UnprovenError("no lease on its slots could be had from the database")

    def _serve(self) -> None:
        self._health = "serving"
        self._cause = None

    def _fail_admission(self, cause: str, seconds_until_retry: float) -> None:
        self._admitted = None
        self._guard = None
        self._retry_at = time.monotonic() + seconds_until_retry
        self._stop_serving(cause)

    def _stop_serving(self, cause: str) -> None:
        if cause != self._cause:
            _log.error("%s is not serving: %s", self.url, cause)
        self._health = "refused"
        self._cause = cause
