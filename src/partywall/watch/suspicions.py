"""Suspicions decides whether a reply that differed from its re-scoring shows a faulty engine.

One tenant's replies never do, or a tenant could stop a healthy model. The sentinel at once sends
its own requests of the same length and shape. If those differ too, or if several tenants' replies
do, that is a finding.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from partywall.gateway.recorder import Recorder
from partywall.lifecycle.deployment import Finding, Place, Suspicion, Target
from partywall.runtimes.events import Shape
from partywall.store.model_store import SAME_SHAPE
from partywall.supervisor import Supervisor
from partywall.verification.verifier import CheckResult, Suspect
from partywall.watch.alerts import Alerts

_TENANTS_THAT_CONVICT = 3
# A rare honest mismatch must not add up to a finding, however long or busy the replica's life.
_WITHIN_SECONDS = 600
_WITHIN_CHECKS = 100
_SECONDS_BETWEEN_ALERTS = 60
_VERDICTS = {
    CheckResult.MATCH: "no_leak_found",
    CheckResult.MISMATCH: "leak",
    CheckResult.UNCHECKED: "inconclusive",
}


class Suspicions:
    def __init__(
        self,
        recorder: Recorder,
        alerts: Alerts,
        tasks: Supervisor,
        report: Callable[[Finding], object],
    ) -> None:
        self._recorder = recorder
        self._alerts = alerts
        self._tasks = tasks
        self._report = report
        # By tenant: when its latest mismatch was, and how many checks had been made by then.
        self._latest: defaultdict[Place, dict[str, tuple[float, int]]] = defaultdict(dict)
        self._alerted: dict[tuple[Place, str | None], float] = {}
        # One shape for each tenant, so that none can crowd out another's, or flood the replica.
        self._waiting: dict[Target, dict[str | None, Shape]] = {}

    def add(self, suspicion: Suspicion) -> None:
        target, tenant, request, shape, checks = suspicion
        now = time.monotonic()
        self._alert(suspicion, now)
        latest = self._latest[target.place]
        if tenant:
            latest[tenant] = (now, checks)
        for name, (then, checks_then) in list(latest.items()):
            if now - then > _WITHIN_SECONDS or not 0 <= checks - checks_then <= _WITHIN_CHECKS:
                del latest[name]
        if len(latest) >= _TENANTS_THAT_CONVICT:
            summary = f"Responses to {len(latest)} tenants differed from their re-scoring."
            latest.clear()
            evidence = {"request": request, "shape": shape._asdict()}
            self._report(Finding(target, "replay", summary, evidence))
        elif target in self._waiting:
            self._waiting[target][tenant] = shape
        else:
            self._waiting[target] = {tenant: shape}
            work = partial(self._follow_up, target)
            on_death = self._alerts.watch_has_stopped
            following_up = self._tasks.start("following up a mismatch", work, on_death)
            target.deployment.uses.until_done(following_up)

    async def probe(self, target: Target, shape: Shape, **cause: str) -> CheckResult:
        """Reports a finding if the replica's replies of that shape differ from their re-scoring."""
        deployment, replica = target
        assert deployment.verifier is not None
        assert replica is not None
        result = await deployment.verifier.reproduce(Suspect(replica, shape))
        where = {"model": deployment.model, "role": deployment.role, "replica": replica}
        if result is CheckResult.UNCHECKED:
            cause["reason"] = "Its requests failed, or could not be scored."
        self._recorder.note("probe", **where, probe=SAME_SHAPE, verdict=_VERDICTS[result], **cause)
        if result is CheckResult.MISMATCH:
            summary = (
                f"The sentinel's own responses to prompts of {shape.prompt_tokens} tokens "
                "differed from their re-scoring."
            )
            self._report(Finding(target, "replay", summary, {"shape": shape._asdict()}))
        return result

    async def _follow_up(self, target: Target) -> None:
        waiting = self._waiting[target]
        while waiting:
            if await self.probe(target, waiting.pop(next(iter(waiting)))) is CheckResult.MISMATCH:
                break
        del self._waiting[target]

    def _alert(self, suspicion: Suspicion, now: float) -> None:
        target, tenant, request, shape, _ = suspicion
        if now < self._alerted.get((target.place, tenant), 0):
            return
        self._alerted[target.place, tenant] = now + _SECONDS_BETWEEN_ALERTS
        model = target.deployment.model
        text = (
            f"A response of {model} ({target.replica}) to a prompt of {shape.prompt_tokens} tokens "
            "differed from its re-scoring. The sentinel is probing that replica."
        )
        self._alerts.send("replay.mismatch", text, model=model, request=request)
