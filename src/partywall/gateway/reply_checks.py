"""ReplyChecks owns the checks that are under way: it chooses the replies, and acts on each result.

A caller cannot tell which replies are chosen. A check runs to its end even if the caller has left,
and only a mismatch is reported: as a finding if it is proof, and otherwise as a suspicion.
"""

import asyncio
import logging
import math
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable

from partywall.errors import RequestError, describe_without_content
from partywall.gateway.outcome import Outcome
from partywall.gateway.recorder import Recorder
from partywall.gateway.routing import Catalog
from partywall.lifecycle.deployment import Deployment, Finding, Suspicion, Target
from partywall.runtimes.job import CheckTime, Job
from partywall.supervisor import cancel_and_wait
from partywall.verification.verifier import CheckResult, GeneratedReply, Judgement

# The checks that a tenant may have waiting, each with its prompt and reply, if all are checked.
# A smaller share needs less room for a burst.
_MOST_WAITING = 64
_FEWEST_WAITING = 8
_log = logging.getLogger(__name__)

_Checks = set[asyncio.Task[CheckResult]]


class ReplyChecks:
    def __init__(
        self, catalog: Catalog, recorder: Recorder, report: Callable[[Finding | Suspicion], object]
    ) -> None:
        # By a CheckResult's value, or "dropped" for want of room.
        self.results: defaultdict[Deployment, Counter[str]] = defaultdict(Counter)
        self._catalog = catalog
        self._recorder = recorder
        self._report = report
        self._chance = secrets.SystemRandom()
        self._jobs: Counter[Deployment] = Counter()
        # By deployment, and by tenant or else None for the sentinel's probes.
        self._running: defaultdict[tuple[Deployment, str | None], _Checks] = defaultdict(set)

    def when_to_check(self, job: Job) -> CheckTime:
        deployment = self._catalog.deployment_of(job)
        if deployment.verifier is None:
            return CheckTime.NEVER
        self._jobs[deployment] += 1
        if _is_awaited_by_a_probe(job):
            return CheckTime.AFTER_SENDING
        if deployment.replay == "hold":
            return CheckTime.BEFORE_SENDING
        chosen = self._chance.random() < deployment.replay
        return CheckTime.AFTER_SENDING if chosen else CheckTime.NEVER

    async def verify(self, job: Job, outcome: Outcome) -> None:
        """Raises RequestError if a reply that is being held must not be sent."""
        reply = outcome.reply
        if job.check is not CheckTime.BEFORE_SENDING:
            # An upstream runtime also traces the first replies at each length, chosen or not.
            chosen = job.check is CheckTime.AFTER_SENDING and reply.choices
            if reply.traced or (chosen and not outcome.replicas):
                self._check_if_there_is_room(job, reply)
        elif outcome.ending == "finished":
            result = await asyncio.shield(self._start(job, reply, urgent=True))
            if result is not CheckResult.MATCH:
                message = "This response could not be verified, and so it was not sent."
                raise RequestError(message, status=503, code="unverified")

    @property
    def idle(self) -> bool:
        return not any(list(self._running.values()))

    def share_checked(self, deployment: Deployment) -> float:
        results = self.results[deployment]
        checked = results[CheckResult.MATCH.value] + results[CheckResult.MISMATCH.value]
        return checked / max(1, self._jobs[deployment])

    async def catch_up(self, deployment: Deployment) -> None:
        """Waits for the checks of the probes' replies so far."""
        if running := self._running[deployment, None]:
            await asyncio.wait(running)

    async def stop(self) -> None:
        await cancel_and_wait(*(check for line in self._running.values() for check in line))

    def _check_if_there_is_room(self, job: Job, reply: GeneratedReply) -> None:
        deployment = self._catalog.deployment_of(job)
        urgent = _is_awaited_by_a_probe(job)
        share = 1 if urgent or deployment.replay == "hold" else deployment.replay
        if len(self._line_of(job)) < max(_FEWEST_WAITING, math.ceil(share * _MOST_WAITING)):
            self._start(job, reply, urgent=urgent)
        else:
            self.results[deployment]["dropped"] += 1

    def _line_of(self, job: Job) -> _Checks:
        tenant = None if _is_awaited_by_a_probe(job) else job.tenant
        return self._running[self._catalog.deployment_of(job), tenant]

    def _start(self, job: Job, reply: GeneratedReply, *, urgent: bool) -> asyncio.Task[CheckResult]:
        check = asyncio.create_task(self._check(job, reply, urgent=urgent))
        line = self._line_of(job)
        line.add(check)
        check.add_done_callback(line.discard)
        return check

    async def _check(self, job: Job, reply: GeneratedReply, *, urgent: bool) -> CheckResult:
        deployment = self._catalog.deployment_of(job)
        assert deployment.verifier is not None
        try:
            result, suspect = await deployment.verifier.check(job, reply, urgent=urgent)
        except Exception as error:  # an error is no evidence of a leak
            _log.error("a reply could not be checked: %s", describe_without_content(error))
            result, suspect = Judgement(CheckResult.UNCHECKED)
        self.results[deployment][result.value] += 1
        request = "" if job.probe else job.id
        if request:
            self._recorder.note("replay", id=request, outcome=result.value)
        if suspect:
            target = Target(deployment, suspect.replica)
            tenant = None if job.probe else job.tenant
            checks = self.results[deployment].total()
            self._report(Suspicion(target, tenant, request, suspect.shape, checks))
        elif result is CheckResult.MISMATCH:
            summary = "A response differed from its replay."
            self._report(Finding(Target(deployment, None), "replay", summary, {"request": request}))
        return result


def _is_awaited_by_a_probe(job: Job) -> bool:
    return job.probe is not None and job.probe.verify_all
