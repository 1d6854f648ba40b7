"""Asks an engine whether partywall-guard is at work in it, and believes that only after a test.

An engine only logs a plugin that fails to load. So a replica is `guarded` only if every worker
says that it covers its cache, its counters move under our probes, and a drill is stopped.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from partywall.runtimes.upstream.engine_client import EngineClient, EngineError
from partywall.runtimes.upstream.engine_instance import EngineInstance
from partywall.runtimes.upstream.engines.engine_adapter import RefusalError
from partywall.runtimes.upstream.handoff import Handoff

# The guard checks such a request as if it were someone else's, and so must fail it.
_DRILL_SALT = "partywall-guard-drill-"
_COUNTERS = ("steps", "pages_wiped", "rows_checked")
# If its ranks cannot be told apart, the engine chooses which scheduler gets each drill.
_DRILLS_FOR_A_SCHEDULER = 8
_SECONDS_FOR_A_DRILL = 30
_LONGEST_REASON = 300


class _Worker(BaseModel):
    counters: dict[str, NonNegativeInt]


class _Latest(BaseModel):
    kind: str = Field(pattern=r"^[a-z]{1,20}$")
    prompt_tokens: NonNegativeInt


class _Scheduler(BaseModel):
    violations: dict[str, NonNegativeInt]
    latest: _Latest | None
    drills: NonNegativeInt
    workers: list[_Worker] = Field(min_length=1)


class GuardReport(BaseModel):
    """What the guard serves at /v1/guard."""

    version: str = Field(max_length=40)
    uncovered: list[str]
    shared: list[str] = []  # stores that it could not keep apart, each with its cure
    schedulers: list[_Scheduler]  # in the order of their ranks

    def of(self, instance: EngineInstance) -> "GuardReport":
        """The part that is about its rank."""
        if instance.rank is None:
            return self
        if len(self.schedulers) != instance.facts.ranks:
            missing = "it does not report on every data-parallel rank"
            return self.model_copy(update={"uncovered": [*self.uncovered, missing]})
        return self.model_copy(update={"schedulers": [self.schedulers[instance.rank]]})

    @property
    def violations(self) -> int:
        return sum(sum(one.violations.values()) for one in self.schedulers)

    @property
    def counters(self) -> list[int]:
        """Each of these rises when every scheduler has stopped a drill."""
        workers = [worker for one in self.schedulers for worker in one.workers]
        counts = [worker.counters.get(name, 0) for worker in workers for name in _COUNTERS]
        return counts + [one.drills for one in self.schedulers]

    def violation_since(self, earlier: "GuardReport") -> _Latest | None:
        for now, then in zip(self.schedulers, earlier.schedulers, strict=False):
            if sum(now.violations.values()) > sum(then.violations.values()):
                return now.latest or _Latest(kind="unknown", prompt_tokens=0)
        return None

    def continues(self, earlier: "GuardReport") -> bool:
        """Whether it can be from the same run of the same guard."""
        now = [self.violations, *self.counters]
        then = [earlier.violations, *earlier.counters]
        return not self.uncovered and len(now) == len(then) and all(map(int.__ge__, now, then))


async def read_report(client: EngineClient) -> GuardReport | None:
    try:
        return GuardReport.model_validate(await client.optional_json("/v1/guard"))
    except ValidationError:
        return None


def why_absent(report: GuardReport | None, cure: str) -> str | None:
    """By the guard's own account."""
    if report is None:
        return f"it has no guard; {cure}"
    if report.uncovered or not report.schedulers:
        return f"its guard is not in place: {'; '.join(report.uncovered)[:_LONGEST_REASON]}"
    return None


class Attestation:
    """Of one replica's guard, before and after its other tests."""

    def __init__(
        self, instance: EngineInstance, read: Callable[[], Awaitable[GuardReport | None]]
    ) -> None:
        self.problem: str | None = None  # why it is not guarded
        self._instance = instance
        self._read_whole = read
        self._before: GuardReport | None = None

    async def begin(self) -> str | None:
        """Returns the problem. Raises RefusalError."""
        cure = self._instance.adapter.to_guard
        report = await self._read() if cure else None
        if report and report.shared:
            raise RefusalError("; ".join(report.shared)[:_LONGEST_REASON])
        self.problem = why_absent(report, cure or "there is one only for SGLang and vLLM")
        if report and not self.problem:
            self.problem = await self._why_unproven(report)
        self._before = None if self.problem else report
        return self.problem

    async def require_no_violation(self) -> None:
        after = self._before and await self._read()
        if self._before and after and (latest := after.violation_since(self._before)):
            failed = f"a request failed its guard's {latest.kind} check"
            raise RefusalError(f"{failed}; replace this engine")

    async def _read(self) -> GuardReport | None:
        report = await self._read_whole()
        return report and report.of(self._instance)

    async def _why_unproven(self, before: GuardReport) -> str | None:
        for _ in range(_DRILLS_FOR_A_SCHEDULER):
            drills = (_answers_a_drill(self._instance) for _ in before.schedulers)
            if any(await asyncio.gather(*drills)):
                return "its guard let a drill through; install the guard again"
            after = await self._read()
            if not (after and after.continues(before)):
                break
            if all(map(int.__gt__, after.counters, before.counters)):
                return None
        return "its guard's counters did not move on every worker; install the guard again"


async def _answers_a_drill(instance: EngineInstance) -> bool:
    route = "/v1/completions"
    body = {"model": instance.model, "prompt": "Hello there", "max_tokens": 1}
    drill = {"cache_salt": _DRILL_SALT + secrets.token_hex(16)}
    if instance.prefill:
        # The prefill worker's guard would stop it before it reached this one.
        handoff = Handoff(instance.prefill, instance, route)
        documents = handoff.documents(body | {"cache_salt": secrets.token_hex(32)}, drill)
    else:
        documents = instance.documents(route, body | drill)
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_DRILL), aclosing(documents):
            return bool([document async for document in documents])
    except (EngineError, TimeoutError):
        return False
