"""Probes every serving replica for ever, within a share of the time, and says if it cannot."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from typing import NamedTuple

from partywall.audit.findings import ProbeResult
from partywall.errors import describe_without_content
from partywall.runtimes.served import ServedModel
from partywall.watch.alerts import Alerts
from partywall.watch.prober import PARTITION, Prober, Target

# What replay cannot see, in a few rounds each.
QUICK = (PARTITION, "shared-cache", "duplicate-ids", "errors", "status-routes", "stored")
DEEP = ("residue", "influence", "crosstalk", "response-cache", "length", "shared-cache")

_FAILURES_BEFORE_AN_ALERT = 3
_SECONDS_OF_WORK_BEFORE_AN_ALERT = 60
_log = logging.getLogger(__name__)


class Lane(NamedTuple):
    probes: Sequence[str]
    brief: bool
    share: float
    # The work that it rests for before it starts, so that it keeps to its share from the outset.
    first_seconds: float = 0
    # Time spent in a busy engine's queue counts as work, and could otherwise mean hours of rest.
    longest_rest: float = math.inf


def lanes_within(share: float) -> list[Lane]:
    """The cheapest check has a lane to itself, so that it never waits for a long probe."""
    if not share:
        return []
    return [
        Lane((PARTITION,) * 8, True, share / 3, first_seconds=0.2, longest_rest=5 / share),
        Lane(QUICK[1:], True, share / 3, first_seconds=0.6),
        Lane(DEEP, False, share / 3, first_seconds=1.2),
    ]


def targets_of(model: ServedModel, role: str) -> Iterator[Target]:
    status = model.runtimes[role].status()
    if status.state == "serving" and not status.replicas:
        yield Target(model, role, None)
    yield from (Target(model, role, r.url) for r in status.replicas if r.state == "serving")


class Sentinel:
    def __init__(
        self,
        models: Mapping[str, ServedModel],
        prober: Prober,
        alerts: Alerts,
        on_result: Callable[[Target, ProbeResult], object],
    ) -> None:
        self.last_result: dict[Target, float] = {}
        self._models, self._prober, self._alerts, self._on_result = (
            models,
            prober,
            alerts,
            on_result,
        )
        self._failures: Counter[Target] = Counter()

    def targets(self) -> list[Target]:
        roles = [(m, role) for m in self._models.values() for role in m.runtimes]
        return [
            t for m, role in roles if m.state_of(role) == "serving" for t in targets_of(m, role)
        ]

    async def keep_watch(self, lanes: Sequence[Lane], only: Target | None = None) -> None:
        patrols: dict[Target, list[asyncio.Task[None]]] = {}
        try:
            while lanes:
                targets = [target for target in self.targets() if only in (None, target)]
                for target in patrols.keys() - targets:
                    del self.last_result[target]
                    for task in patrols.pop(target):
                        task.cancel()
                for target in targets:
                    if target not in patrols:
                        self.last_result[target] = time.time()
                        patrols[target] = [
                            asyncio.create_task(self._patrol(target, n)) for n in lanes
                        ]
                    self._check_alive(target, _SECONDS_OF_WORK_BEFORE_AN_ALERT / lanes[0].share)
                await asyncio.sleep(0.5)
        finally:
            for task in (task for tasks in patrols.values() for task in tasks):
                task.cancel()

    def _check_alive(self, target: Target, patience: float) -> None:
        if time.time() - self.last_result[target] > min(patience, 3600):
            self.last_result[target] = time.time()
            self._alert(target, "sentinel.stopped", "has finished no probe for too long")

    async def _patrol(self, target: Target, lane: Lane) -> None:
        while True:
            await asyncio.sleep(lane.first_seconds * (1 / lane.share - 1))
            try:
                run = self._prober.run(
                    target,
                    lane.probes,
                    brief=lane.brief,
                    share=lane.share,
                    longest_rest=lane.longest_rest,
                )
                async with aclosing(run) as results:
                    async for result in results:
                        self._note(target, result)
            except Exception as error:
                _log.error("a probe failed: %s", describe_without_content(error))
                self._count_failure(target)
                await asyncio.sleep(1)

    def _note(self, target: Target, result: ProbeResult) -> None:
        self.last_result[target] = time.time()
        self._on_result(target, result)
        # Beside another gateway, llama.cpp's cache is rightly never hit.
        replicas = target.model.runtimes[target.role].status().replicas
        caches = not any(r.url == target.replica and not r.reuses for r in replicas)
        if result.name == "length" and result.verdict == "inconclusive":
            self._alert(target, "sentinel.doubt", f"could not clear long prompts: {result.summary}")
        elif result.name == PARTITION and result.control_passed:
            self._failures[target] = 0
        elif result.name == "survey" or (result.name == PARTITION and caches):
            self._count_failure(target)

    def _count_failure(self, target: Target) -> None:
        self._failures[target] += 1
        if self._failures[target] == _FAILURES_BEFORE_AN_ALERT:
            self._alert(target, "sentinel.blind", "keeps failing its controls, and can see no leak")

    def _alert(self, target: Target, kind: str, text: str) -> None:
        where = f"{target.model.name} ({target.replica or target.role})"
        self._alerts.send(kind, f"The sentinel of {where} {text}.", model=target.model.name)
