"""Worker owns the connection to one URL: it checks the engine's health, and notices restarts.

The engine there may have several data-parallel ranks. Each is a replica, and they share this.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pkgutil import resolve_name

from partywall.config import KnownBad, UpstreamConfig
from partywall.errors import describe_without_content
from partywall.registry import ENGINES
from partywall.runtimes.protocol import Health, Role
from partywall.runtimes.upstream.attestation import GuardReport, read_report
from partywall.runtimes.upstream.encoders.encoder_dialects import dialect_of
from partywall.runtimes.upstream.engine_client import ConnectionLostError, EngineClient, EngineError
from partywall.runtimes.upstream.engines.engine_adapter import (
    EngineAdapter,
    EngineFacts,
    RefusalError,
)
from partywall.runtimes.upstream.known_bad import VersionVerdict, judge
from partywall.supervisor import Supervisor, cancel_and_wait

_SECONDS_BETWEEN_CHECKS = 0.5
# A request of ours that the guard stops has it read at once. This is for anyone else's.
_SECONDS_BETWEEN_GUARD_REPORTS = 2
_SECONDS_BETWEEN_INSPECTIONS = 5
# An engine that is only overloaded may fail a check or two, and still finish its requests.
_SECONDS_UNHEALTHY = 30
# SGLang says who it is, and a guard reports, only between steps. One tenant's step can be long.
_SECONDS_IN_ONE_STEP = 300
_PLACES: dict[Role, str] = {
    "whole": "it is a whole engine; list it in urls, in a model with no prefill_urls",
    "prefill": "it is a prefill worker; list it in prefill_urls, and its decode workers in urls",
    "decode": "it is a decode worker; list it in urls, and its prefill workers in prefill_urls",
}
_log = logging.getLogger(__name__)

# Is given each new report, and returns whether it has a new violation.
GuardReader = Callable[[GuardReport | None], bool]


@dataclass(frozen=True, eq=False)
class EngineRun:
    """One run of an engine, from its start to its stop."""

    identity: str | None
    model: str
    facts: EngineFacts


class Worker:
    def __init__(
        self,
        url: str,
        role: Role,
        config: UpstreamConfig,
        key: str | None,
        tasks: Supervisor,
        on_run: Callable[[EngineRun], object],
    ) -> None:
        self.url = url
        self.role = role
        self.run: EngineRun | None = None
        self.verdict = VersionVerdict(None, ())
        self.guard_readers: set[GuardReader] = set()
        self.has_been_guarded = False
        adapter: type[EngineAdapter] = resolve_name(ENGINES[config.runtime])
        self.adapter = adapter(EngineClient(url, key, keep_alive=adapter.keep_alive))
        self.dialect = dialect_of(config.runtime, self.adapter.client)
        self._config = config
        self._on_run = on_run
        self._known_bad: Sequence[KnownBad] = ()
        self._health: Health = "starting"
        self._cause: str | None = None
        self._identity: str | None = None
        self._identified_at = 0.0
        self._healthy_at = time.monotonic()
        self._answered_at = 0.0
        self._inspect_at = 0.0
        self._was_lost = False
        self._guard_read_at = 0.0
        self._reading_the_guard = asyncio.Lock()
        self._watching = tasks.start(f"health of {url}", self._watch)

    @property
    def is_up(self) -> bool:
        return self._health == "serving" and not self.verdict.refusal

    @property
    def cause(self) -> str | None:
        """Why it is not up. None while it is, and until it has first been checked."""
        return self._cause or self.verdict.refusal

    def judge_by(self, known_bad: Sequence[KnownBad]) -> None:
        self._known_bad = known_bad
        earlier = self.verdict
        self.verdict = VersionVerdict(None, ())
        if self.run:
            self.verdict = judge(self._config.runtime, self.run.facts.version, known_bad)
        if self.verdict.refusal not in (None, earlier.refusal):
            _log.error("%s is not serving: %s", self.url, self.verdict.refusal)

    async def read_guard(self) -> GuardReport | None:
        """One at a time, so that each report is later than the one before."""
        async with self._reading_the_guard:
            report = await read_report(self.adapter.client)
            self._guard_read_at = time.monotonic()
            return report

    async def check_the_guard(self) -> bool:
        """Reports any new violation, and returns whether it did. Raises ConnectionLostError."""
        if not self.guard_readers:
            return False
        report = await self.read_guard()
        return True in [read(report) for read in list(self.guard_readers)]

    def lose(self, error: EngineError) -> None:
        """It is drained until it answers again, and tested again if it may have restarted."""
        if isinstance(error, ConnectionLostError) and error.url not in (None, self.url):
            return  # it was the other half of a split
        self._was_lost = True
        denied = error.status in (401, 403)
        self._stop(f"{error}; check api_key_env" if denied else f"it cannot be used: {error}")

    async def close(self) -> None:
        await cancel_and_wait(self._watching)
        await self.adapter.client.close()

    async def _watch(self) -> None:
        while True:
            try:
                await self._check()
            except EngineError as error:
                self.lose(error)
                if self._is_frozen(error):
                    await self.adapter.client.give_up()
            except Exception as error:
                is_refusal = isinstance(error, RefusalError)
                failure = f"it cannot be inspected: {describe_without_content(error)}"
                self._stop(str(error) if is_refusal else failure)
                self._inspect_at = time.monotonic() + _SECONDS_BETWEEN_INSPECTIONS
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)

    def _is_frozen(self, error: EngineError) -> bool:
        """One that refuses connections may be draining, and will end its requests itself."""
        if isinstance(error, ConnectionLostError):
            return error.timed_out
        return time.monotonic() > self._healthy_at + _SECONDS_UNHEALTHY

    async def _check(self) -> None:
        await self.adapter.client.check_health(self.adapter.health_route)
        self._healthy_at = time.monotonic()
        try:
            await self._check_the_run()
            self._answered_at = time.monotonic()
        except ConnectionLostError as error:
            # A restart would have broken the connection. So it is the same run, and busy.
            is_busy = error.timed_out and not error.never_sent and self._health == "serving"
            if not is_busy or time.monotonic() > self._answered_at + _SECONDS_IN_ONE_STEP:
                raise

    async def _check_the_run(self) -> None:
        await self._notice_a_restart()
        if self.run is None and time.monotonic() >= self._inspect_at:
            await self._inspect()
        is_due = self._guard_read_at + _SECONDS_BETWEEN_GUARD_REPORTS <= time.monotonic()
        if is_due or self._health != "serving":
            await self.check_the_guard()
        if self.run and not self._was_lost:
            self._health = "serving"
            self._cause = None

    async def _notice_a_restart(self) -> None:
        was_lost = self._was_lost
        due = self._identified_at + self.adapter.seconds_between_identities <= time.monotonic()
        if not (due or was_lost):
            return
        self._was_lost = False
        identity = await self.adapter.identity()
        self._identified_at = time.monotonic()
        if identity != self._identity or (was_lost and not identity):
            self._identity = identity
            self.run = None
            self._inspect_at = 0.0
            self.guard_readers.clear()

    async def _inspect(self) -> None:
        listing = await self.adapter.find_model(self._config.upstream_model)
        facts = await self.adapter.inspect(listing)
        if facts.role not in (None, self.role):
            raise RefusalError(_PLACES[facts.role or self.role])
        if self._config.task != "generate":
            facts = await self.dialect.facts_for(self._config.task, facts)
        self.run = EngineRun(self._identity, listing["id"], facts)
        self.judge_by(self._known_bad)
        self._on_run(self.run)

    def _stop(self, cause: str) -> None:
        if cause != self._cause:
            _log.error("%s is not serving: %s", self.url, cause)
        self._health = "refused"
        self._cause = cause
