"""Replica owns the health of one URL: it admits the engine there, watches it, and drains it.

An engine gets a tenant's prompt only while it is the same instance that passed admission.
"""

import asyncio
import logging
import time
from contextlib import suppress
from pkgutil import resolve_name

from partywall.config import UpstreamConfig
from partywall.errors import RequestError, describe_without_content
from partywall.registry import ENGINES
from partywall.runtimes.protocol import Health, ReplicaStatus
from partywall.runtimes.upstream.admission import Admission, UnprovenError
from partywall.runtimes.upstream.engine_client import EngineClient, EngineError
from partywall.runtimes.upstream.engine_instance import AdmittedEngine, EngineInstance
from partywall.runtimes.upstream.engines.engine_adapter import EngineAdapter, RefusalError
from partywall.runtimes.upstream.replica_lease import LeaseStore, ReplicaLease
from partywall.runtimes.upstream.slots import Slots
from partywall.runtimes.upstream.token_counter import TokenCounter
from partywall.supervisor import Supervisor, cancel_and_wait

_SECONDS_BETWEEN_CHECKS = 0.5
# Until an engine that has not restarted gets another test.
_SECONDS_AFTER_A_REFUSAL = 120
_SECONDS_AFTER_A_FAILED_CONTROL = 5
_SECONDS_FOR_A_LEASE = 10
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
    ) -> None:
        self.url = url
        self._config = config
        self._counter = counter
        self._leases = leases
        self._tasks = tasks
        adapter: type[EngineAdapter] = resolve_name(ENGINES[config.runtime])
        self._adapter = adapter(EngineClient(url, key, keep_alive=adapter.keep_alive))
        self._health: Health = "starting"
        self._cause: str | None = None
        self._admitted: AdmittedEngine | None = None
        self._identity: str | None = None
        self._identified_at = 0.0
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
        started = engine.instance.facts.started
        return ReplicaStatus(self.url, self._health, self._cause, warnings, reuses, started)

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
            except UnprovenError as error:
                self._fail_admission(str(error), _SECONDS_AFTER_A_FAILED_CONTROL)
            except (RefusalError, RequestError) as error:
                self._fail_admission(str(error), _SECONDS_AFTER_A_REFUSAL)
            except Exception as error:
                cause = f"admission failed: {describe_without_content(error)}"
                self._fail_admission(cause, _SECONDS_AFTER_A_REFUSAL)
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)

    async def _check(self) -> None:
        await self._adapter.client.text(self._adapter.health_route)
        await self._notice_a_restart()
        if self._admitted is None:
            if time.monotonic() >= self._retry_at:
                await self._admit()
            return
        if not self._was_lost:
            self._serve()
        instance = self._admitted.instance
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
            self._retry_at = 0.0

    async def _admit(self) -> None:
        if self._health == "serving":
            self._stop_serving("it has restarted, and is being tested again")
        listing = await self._adapter.find_model(self._config.upstream_model)
        facts = await self._adapter.inspect(listing)
        slots = Slots(facts.slots, await self._take_a_lease()) if facts.slots else None
        instance = EngineInstance(self._adapter, self._identity, listing["id"], facts, slots)
        admitted = await Admission(instance, self._counter, self._config.context).run()
        if await self._adapter.identity() != instance.identity:
            raise UnprovenError("it restarted during its test")
        self._admitted = admitted
        self._serve()
        for warning in admitted.warnings:
            _log.warning("%s: %s", self.url, warning)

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
        self._retry_at = time.monotonic() + seconds_until_retry
        self._stop_serving(cause)

    def _stop_serving(self, cause: str) -> None:
        if cause != self._cause:
            _log.error("%s is not serving: %s", self.url, cause)
        self._health = "refused"
        self._cause = cause
