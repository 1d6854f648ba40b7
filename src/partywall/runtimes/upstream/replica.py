"""Replica owns the state of one URL: it admits the engine there, watches it, and drains it."""

import asyncio
import logging
import time
from contextlib import suppress

from partywall.config import UpstreamConfig
from partywall.errors import RequestError, describe_without_content
from partywall.runtimes.protocol import ReplicaStatus, State
from partywall.runtimes.upstream.admission import Admission, UnprovenError
from partywall.runtimes.upstream.claim import Claim, ClaimStore
from partywall.runtimes.upstream.counting import Counter
from partywall.runtimes.upstream.dialect import RefusalError, find_model
from partywall.runtimes.upstream.engine import Engine
from partywall.runtimes.upstream.engines import DIALECTS
from partywall.runtimes.upstream.link import EngineError, Link
from partywall.runtimes.upstream.slots import Slots

_SECONDS_BETWEEN_CHECKS = 0.5
_RETEST = 120  # seconds until a refused engine that has not restarted gets another test
_SECONDS_FOR_A_CLAIM = 10
_log = logging.getLogger(__name__)


class Replica:
    def __init__(
        self,
        url: str,
        config: UpstreamConfig,
        key: str | None,
        counter: Counter,
        claims: ClaimStore,
    ) -> None:
        self.url = url
        self._config, self._counter, self._claims = config, counter, claims
        dialect = DIALECTS[config.runtime]
        self._dialect = dialect(Link(url, key, keep_alive=dialect.keep_alive))
        self._state: State = "starting"
        self._cause: str | None = None
        self._admitted: Engine | None = None
        self._identity: str | None = None
        self._identified = self._retry_at = 0.0
        self._was_lost = False
        self._keeping_claim: asyncio.Task[None] | None = None
        self._watching = asyncio.create_task(self._watch())

    @property
    def engine(self) -> Engine | None:
        """None unless it may be given a tenant's request now."""
        engine = self._admitted if self._state == "serving" else None
        return engine if engine and (not engine.slots or engine.slots.claim.may_send) else None

    def status(self) -> ReplicaStatus:
        engine = self._admitted
        warnings = list(engine.facts.warnings) if engine else []
        reuses = not (engine and engine.slots and engine.slots.claim.tenure is None)
        if not reuses:
            warnings.append("nothing is reused from its cache while another gateway may use it")
        started = engine.facts.started if engine else 0
        return ReplicaStatus(self.url, self._state, self._cause, warnings, reuses, started)

    def lose(self, error: EngineError) -> None:
        """It is drained until it answers again, and tested again if it may have restarted."""
        self._was_lost = True
        denied = error.status in (401, 403)
        self._refuse(f"{error}; check api_key_env" if denied else f"it cannot be used: {error}")

    async def close(self) -> None:
        await _end(self._watching)
        await _end(self._keeping_claim)
        await self._dialect.link.close()

    async def _watch(self) -> None:
        while True:
            try:
                await self._check()
            except EngineError as error:
                self.lose(error)
            except (RefusalError, RequestError) as error:
                soon = isinstance(error, UnprovenError)
                self._admitted, self._retry_at = None, time.monotonic() + (5 if soon else _RETEST)
                self._refuse(str(error))
            except Exception as error:
                self._admitted, self._retry_at = None, time.monotonic() + _RETEST
                self._refuse(f"admission failed: {describe_without_content(error)}")
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)

    async def _check(self) -> None:
        await self._dialect.link.text(self._dialect.health_route)
        due = self._identified + self._dialect.seconds_between_identities <= time.monotonic()
        if due or self._was_lost:
            was_lost, self._was_lost = self._was_lost, False
            identity, self._identified = await self._dialect.identity(), time.monotonic()
            if identity != self._identity or (was_lost and not (identity and self._admitted)):
                self._identity, self._admitted, self._retry_at = identity, None, 0.0
        if (engine := self._admitted) is None:
            if time.monotonic() >= self._retry_at:
                await self._admit()
            return
        if not self._was_lost:
            self._state, self._cause = "serving", None
        if engine.slots and not engine.slots.proven and engine.slots.claim.tenure is not None:
            with suppress(UnprovenError):
                await Admission(engine, self._counter, None).run(only_the_cache=True)

    async def _admit(self) -> None:
        if self._state == "serving":
            self._refuse("it has restarted, and is being tested again")
        listing = await find_model(self._dialect.link, self._config.upstream_model)
        facts = await self._dialect.inspect(listing)
        slots = Slots(facts.slots, await self._claim()) if facts.slots else None
        engine = Engine(self._dialect, self._identity, listing["id"], facts, slots)
        await Admission(engine, self._counter, self._config.context).run()
        if await self._dialect.identity() != engine.identity:
            raise UnprovenError("it restarted during its test")
        self._admitted, self._state, self._cause = engine, "serving", None
        for warning in facts.warnings:
            _log.warning("%s: %s", self.url, warning)

    async def _claim(self) -> Claim:
        await _end(self._keeping_claim)
        # Gateways may know one replica by different URLs.
        claim = Claim(self._claims, self._identity or self.url)
        self._keeping_claim = asyncio.create_task(claim.keep())
        for _ in range(10 * _SECONDS_FOR_A_CLAIM):
            if claim.may_send:
                return claim
            await asyncio.sleep(0.1)
        raise UnprovenError("no lease on its slots could be had from the database")

    def _refuse(self, cause: str) -> None:
        if cause != self._cause:
            _log.error("%s is not serving: %s", self.url, cause)
        self._state, self._cause = "refused", cause


async def _end(task: asyncio.Task[None] | None) -> None:
    if task is not None:
        task.cancel()
        await asyncio.wait([task])
