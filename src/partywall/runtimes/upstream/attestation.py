"""Asks an engine whether partywall-guard is at work in it, and believes that only after a test.

An engine only logs a plugin that fails to load. So a replica is `guarded` only if every worker
says that it covers its cache, its counters move under our probes, and a drill is stopped.
"""

import asyncio
import secrets
from contextlib import suppress

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from partywall.runtimes.upstream.engine_client import EngineClient, EngineError
from partywall.runtimes.upstream.engine_instance import EngineInstance

# The guard checks such a request as if it were someone else's, and so must fail it.
_DRILL_SALT = "partywall-guard-drill-"
_COUNTERS = ("steps", "pages_wiped", "rows_checked")
# With data parallelism, the engine chooses which scheduler gets each drill.
_DRILLS_FOR_A_SCHEDULER = 8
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
    schedulers: list[_Scheduler]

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


async def why_unproven(instance: EngineInstance, before: GuardReport) -> str | None:
    client = instance.adapter.client
    for _ in range(_DRILLS_FOR_A_SCHEDULER):
        if any(await asyncio.gather(*(_answers_a_drill(instance) for _ in before.schedulers))):
            return "its guard let a drill through; install the guard again"
        after = await read_report(client)
        if not (after and after.continues(before)):
            break
        if all(map(int.__gt__, after.counters, before.counters)):
            return None
    return "its guard's counters did not move on every worker; install the guard again"


async def _answers_a_drill(instance: EngineInstance) -> bool:
    salt = _DRILL_SALT + secrets.token_hex(16)
    body = {"model": instance.model, "prompt": "Hello there", "max_tokens": 1, "cache_salt": salt}
    with suppress(EngineError):
        await instance.adapter.client.text("/v1/completions", body)
        return True
    return False
