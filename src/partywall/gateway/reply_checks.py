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
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace

from partywall.errors import RequestError, describe_without_content
from partywall.gateway import footprint
from partywall.gateway.outcome import Outcome
from partywall.gateway.recorder import Recorder
from partywall.gateway.routing import Catalog
from partywall.lifecycle.deployment import Deployment, Finding, Suspicion, Target
from partywall.runtimes.events import Shape
from partywall.runtimes.in_flight import InFlight
from partywall.runtimes.job import CheckTime, Job
from partywall.supervisor import cancel_and_wait
from partywall.verification.verifier import CheckResult, Judgement

# The checks that a tenant may have waiting, each with its prompt and reply, if all are checked.
# A smaller share needs less room for a burst.
_MOST_WAITING = 64
_FEWEST_WAITING = 8
_MOST_BYTES_WAITING = 96 * 2**20
_BYTES_PER_PROMPT_TOKEN = 40
MOST_HELD = 64  # replies, for each tenant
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
        self._held = InFlight(MOST_HELD, "held replies")
        self._waiting_bytes = InFlight(_MOST_BYTES_WAITING, "bytes", _MOST_BYTES_WAITING)
        # By deployment, and by tenant or else None for the sentinel's probes.
        self._running: defaultdict[tuple[Deployment, str | None], _Checks] = defaultdict(set)

    def with_its_check(self, job: Job) -> Job:
        check = self._when_to_check(job)
        return job if check is job.check else replace(job, check=check)

    def _when_to_check(self, job: Job) -> CheckTime:
        deployment = self._catalog.deployment_of(job)
        if deployment.verifier is None or job.generation.only_counts:  # a count has no reply
            return CheckTime.NEVER
        self._jobs[deployment] += 1
        if _is_awaited_by_a_probe(job):
            return CheckTime.AFTER_SENDING
        if deployment.replay == "hold":
            return CheckTime.BEFORE_SENDING
        chosen = self._chance.random() < deployment.replay
        return CheckTime.AFTER_SENDING if chosen else CheckTime.NEVER

    def room_for(self, job: Job) -> AbstractContextManager[object]:
        """Raises RequestError, before any work is done, if too many replies are being held."""
        held = job.check is CheckTime.BEFORE_SENDING
        return self._held.counting(job.tenant, 1) if held else nullcontext()

    async def verify(self, job: Job, outcome: Outcome) -> None:
        """Raises RequestError if a reply that is being held must not be sent."""
        reply = outcome.reply
        if job.check is not CheckTime.BEFORE_SENDING:
            # An upstream runtime also traces the first replies at each length, chosen or not.
            chosen = job.check is CheckTime.AFTER_SENDING and reply.choices
            if reply.traced or (chosen and not outcome.replicas):
                self._check_if_there_is_room(job, outcome)
        elif outcome.ending == "finished":
            result = await asyncio.shield(self._start(job, outcome, urgent=True))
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
        if running := self._running.get((deployment, None)):
            await asyncio.wait(running)

    def forget(self, deployment: Deployment) -> None:
        """Once it has stopped, so that its memory can be freed."""
        self.results.pop(deployment, None)
        del self._jobs[deployment]
        for line in [line for line in self._running if line[0] is deployment]:
            del self._running[line]

    async def stop(self) -> None:
        await cancel_and_wait(*(check for line in self._running.values() for check in line))

    def _check_if_there_is_room(self, job: Job, outcome: Outcome) -> None:
        deployment = self._catalog.deployment_of(job)
        urgent = _is_awaited_by_a_probe(job)
        share = 1 if urgent or deployment.replay == "hold" else deployment.replay
        has_room = len(self._line_of(job)) < max(_FEWEST_WAITING, math.ceil(share * _MOST_WAITING))
        size = sum(map(footprint.of_delta, outcome.reply.choices.values()))
        size += _BYTES_PER_PROMPT_TOKEN * outcome.usage.prompt_tokens
        memory = ExitStack()
        try:
            if has_room:
                memory.enter_context(self._waiting_bytes.counting(job.tenant, size))
                self._start(job, outcome, urgent=urgent).add_done_callback(lambda _: memory.close())
                return
        except RequestError:
            pass
        self.results[deployment]["dropped"] += 1

    def _line_of(self, job: Job) -> _Checks:
        tenant = None if _is_awaited_by_a_probe(job) else job.tenant
        return self._running[self._catalog.deployment_of(job), tenant]

    def _start(self, job: Job, outcome: Outcome, *, urgent: bool) -> asyncio.Task[CheckResult]:
        check = asyncio.create_task(self._check(job, outcome, urgent=urgent))
        line = self._line_of(job)
        line.add(check)
        check.add_done_callback(line.discard)
        self._catalog.deployment_of(job).uses.until_done(check)
        return check

    async def _check(self, job: Job, outcome: Outcome, *, urgent: bool) -> CheckResult:
        deployment = self._catalog.deployment_of(job)
        assert deployment.verifier is not None
        # Re-scoring sends the prompt to an engine again. An exact replay has memory of its own.
        model = self._catalog.models[job.model]
        try:
            with model.until_quarantined(job) if outcome.replicas else nullcontext():
                result, suspect = await deployment.verifier.check(job, outcome.reply, urgent=urgent)
        except RequestError:
            result, suspect = Judgement(CheckResult.UNCHECKED)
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
            evidence = {"request": request, "shape": _shape_of(job, outcome)._asdict()}
            self._report(Finding(Target(deployment, None), "replay", summary, evidence))
        return result


def _shape_of(job: Job, outcome: Outcome) -> Shape:
    generation = job.generation
    usage = outcome.usage
    return Shape(
        prompt_tokens=usage.prompt_tokens // len(generation.prompts),
        cached_tokens=(usage.cached_tokens or 0) // len(generation.prompts),
        reply_tokens=usage.completion_tokens // generation.choice_count,
        choices=generation.n,
        stream=generation.stream,
    )


def _is_awaited_by_a_probe(job: Job) -> bool:
    return job.probe is not None and job.probe.verify_all
