"""Sentinel probes every serving engine for ever, within a share of the time.

It alerts if no probe of an engine finishes for too long, or if the check of cache hits keeps
failing its control.
"""

import asyncio
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import NamedTuple

from partywall.audit.results import ProbeResult
from partywall.errors import describe_without_content
from partywall.json_values import Json
from partywall.lifecycle.deployment import Deployment, Target
from partywall.lifecycle.served_model import ServedModel
from partywall.lifecycle.transitions import State
from partywall.store.model_store import GATEWAY_PROBES
from partywall.supervisor import Supervisor
from partywall.watch.alerts import Alerts
from partywall.watch.own_probes import PARTITION
from partywall.watch.prober import Prober, probes_for

# What replay cannot see, in a few rounds each.
QUICK_PROBES = ("shared-cache", *GATEWAY_PROBES)
DEEP_PROBES = ("residue", "influence", "crosstalk", "response-cache", "length", "shared-cache")

_FAILURES_BEFORE_AN_ALERT = 3
_SECONDS_OF_WORK_BEFORE_AN_ALERT = 60
_SECONDS_BETWEEN_LOOKS = 0.5
_OVERDUE = "has finished no probe for too long"
_BLIND = "keeps failing its controls, and can see no leak"
_log = logging.getLogger(__name__)

_Lanes = list[asyncio.Task[None]]


class Lane(NamedTuple):
    """Probes that are run in turn, over and over, beside the other lanes."""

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
        Lane(QUICK_PROBES, True, share / 3, first_seconds=0.6),
        Lane(DEEP_PROBES, False, share / 3, first_seconds=1.2),
    ]


class Sentinel:
    def __init__(
        self,
        models: Mapping[str, ServedModel],
        prober: Prober,
        alerts: Alerts,
        tasks: Supervisor,
        on_result: Callable[[Target, ProbeResult], object],
        last_pass: dict[tuple[str, str], float],
    ) -> None:
        """It keeps `last_pass` up to date: by model and role, when a probe last found no leak."""
        self.last_result: dict[Target, float] = {}
        self._last_pass = last_pass
        self._models = models
        self._prober = prober
        self._alerts = alerts
        self._tasks = tasks
        self._on_result = on_result
        self._failures: Counter[Target] = Counter()
        self._seconds_served: dict[Target, float] = defaultdict(float)  # since its last result
        self._overdue: set[Target] = set()
        self._watching: list[asyncio.Task[None]] = []

    def start(self, lanes: Sequence[Lane], only: Target | None = None) -> None:
        if lanes:
            work = partial(self._keep_watch, lanes, only)
            watching = self._tasks.start("sentinel", work, self._alerts.watch_has_stopped)
            self._watching.append(watching)

    def stop(self) -> None:
        while self._watching:
            self._watching.pop().cancel()

    @property
    def is_on(self) -> bool:
        return bool(self._watching)

    def blind_spots(self, deployment: Deployment) -> list[Json]:
        """Its engines in which a leak would now go unseen, each with the reason."""
        failing = (t for t, count in self._failures.items() if count >= _FAILURES_BEFORE_AN_ALERT)
        reasons = dict.fromkeys(self._overdue, _OVERDUE) | dict.fromkeys(failing, _BLIND)
        return [
            {"replica": target.replica, "reason": reason}
            for target, reason in reasons.items()
            if target.deployment is deployment
        ]

    async def _keep_watch(self, lanes: Sequence[Lane], only: Target | None) -> None:
        """Keeps a task in each lane for each engine. One that is away only pauses its lanes."""
        running: dict[Target, _Lanes] = {}
        try:
            while True:
                self._follow_the_targets(running, lanes, only)
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        finally:
            for target in running:
                self._leave(target, running[target])

    def _follow_the_targets(
        self, running: dict[Target, _Lanes], lanes: Sequence[Lane], only: Target | None
    ) -> None:
        active = self._active_deployments()
        for target in running.keys() - (target for one in active for target in one.targets()):
            self._leave(target, running.pop(target))
        serving = (target for one in active for target in one.serving_targets())
        for target in (target for target in serving if only in (None, target)):
            if target not in running:
                self.last_result[target] = time.time()
                running[target] = [self._start_lane(target, lane) for lane in lanes]
            self._check_alive(target, _SECONDS_OF_WORK_BEFORE_AN_ALERT / lanes[0].share)

    def _leave(self, target: Target, lanes: _Lanes) -> None:
        for task in lanes:
            task.cancel()
        for records in (self.last_result, self._seconds_served, self._failures):
            records.pop(target, None)
        self._overdue.discard(target)

    def _active_deployments(self) -> list[Deployment]:
        return [
            deployment
            for model in self._models.values()
            for role, deployment in model.deployments.items()
            if model.state_of(role) is State.ACTIVE
        ]

    def _start_lane(self, target: Target, lane: Lane) -> asyncio.Task[None]:
        work = partial(self._keep_probing, target, lane)
        return self._tasks.start("sentinel's lane", work, self._alerts.watch_has_stopped)

    def _check_alive(self, target: Target, seconds: float) -> None:
        self._seconds_served[target] += _SECONDS_BETWEEN_LOOKS
        if self._seconds_served[target] > min(seconds, 3600):
            self._seconds_served[target] = 0
            self._overdue.add(target)
            self._alert(target, "sentinel.stopped", _OVERDUE)

    async def _keep_probing(self, target: Target, lane: Lane) -> None:
        while not target.is_gone:
            await asyncio.sleep(lane.first_seconds * (1 / lane.share - 1))
            try:
                run = self._prober.run_in_a_lane(
                    target,
                    lane.probes,
                    brief=lane.brief,
                    share=lane.share,
                    longest_rest=lane.longest_rest,
                )
                async with aclosing(run) as results:
                    async for result in results:
                        if result.verdict == "leak" or not target.is_gone:
                            self._note(target, result)
            except Exception as error:
                _log.error("a probe failed: %s", describe_without_content(error))
                self._count_failure(target)
                await asyncio.sleep(1)

    def _note(self, target: Target, result: ProbeResult) -> None:
        self.last_result[target] = time.time()
        self._seconds_served[target] = 0
        self._overdue.discard(target)
        if result.verdict == "no_leak_found":
            self._last_pass[target.deployment.model, target.deployment.role] = time.time()
        self._on_result(target, result)
        (quickest,) = probes_for(target, [PARTITION])
        if result.name == "length" and result.verdict == "inconclusive":
            self._alert(target, "sentinel.doubt", f"could not clear long prompts: {result.summary}")
        elif result.name == quickest and result.control_passed:
            self._failures[target] = 0
        elif result.name == "survey" or (result.name == quickest and target.reuses_its_cache):
            self._count_failure(target)

    def _count_failure(self, target: Target) -> None:
        self._failures[target] += 1
        if self._failures[target] == _FAILURES_BEFORE_AN_ALERT:
            self._alert(target, "sentinel.blind", _BLIND)

    def _alert(self, target: Target, kind: str, text: str) -> None:
        model = target.deployment.model
        where = f"{model} ({target.replica or target.deployment.role})"
        self._alerts.send(kind, f"The sentinel of {where} {text}.", model=model)
