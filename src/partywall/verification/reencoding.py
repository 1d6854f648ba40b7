"""Reencoding verifies an upstream encoder's reply by having its engine compute it again.

That is under a fresh salt, and in other batches. Rounding differs a little, so a mismatch is only
a suspicion: watch/suspicions.py decides what follows from it.
"""

import asyncio
import logging
import random
from collections import defaultdict
from contextlib import nullcontext

from partywall.audit.encoders.encoder_calls import TOLERANCE, distance
from partywall.audit.encoders.encoder_probes import EncoderCrosstalkProbe
from partywall.audit.results import ProbeResult
from partywall.isolation.domain import passing_domain
from partywall.runtimes.events import Shape
from partywall.runtimes.job import Job
from partywall.runtimes.pooling_limits import unpacked
from partywall.runtimes.pooling_params import Task
from partywall.runtimes.upstream.encoders.encoder_transport import session_with
from partywall.runtimes.upstream.encoders.remote_encoder import BATCH_INPUTS
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.upstream_runtime import UpstreamRuntime
from partywall.verification.verifier import CheckResult, GeneratedReply, Judgement, Suspect

_RESULTS = {"leak": CheckResult.MISMATCH, "no_leak_found": CheckResult.MATCH}
_log = logging.getLogger(__name__)


class Reencoding:
    def __init__(self, runtime: UpstreamRuntime, task: Task) -> None:
        self._runtime = runtime
        self._task = task
        self._tenant_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def check(self, job: Job, reply: GeneratedReply, *, urgent: bool) -> Judgement:
        if reply.traced is None or reply.usage is None:
            return Judgement(CheckResult.UNCHECKED)
        replica = reply.traced.replica
        try:
            async with nullcontext() if urgent else self._tenant_locks[job.tenant]:
                is_same = await self._repeats(job, reply, replica)
                is_same = is_same or await self._repeats(job, reply, replica)
        except EngineError as error:
            _log.error("a reply from %s could not be computed again: %s", replica, error)
            return Judgement(CheckResult.UNCHECKED)
        if is_same:
            return Judgement(CheckResult.MATCH)
        shape = Shape(reply.usage.prompt_tokens // len(reply.choices))
        return Judgement(CheckResult.MISMATCH, Suspect(replica, shape))

    async def reproduce(self, suspect: Suspect) -> CheckResult:
        result = ProbeResult("", "")
        try:
            session = session_with(self._runtime.encoder_at(suspect.replica), self._task)
            await EncoderCrosstalkProbe(session, result).run_at(suspect.shape.prompt_tokens)
        except EngineError as error:
            _log.error("%s could not be probed: %s", suspect.replica, error)
        return _RESULTS.get(result.verdict, CheckResult.UNCHECKED)

    async def _repeats(self, job: Job, reply: GeneratedReply, replica: str) -> bool:
        params = job.generation.pooling
        assert params is not None
        encoder = self._runtime.encoder_at(replica)
        inputs = await encoder.plan(job.tenant, job.generation)
        # In the same batch, rows that were swapped would be swapped again.
        order = random.sample(range(len(inputs)), len(inputs))
        at_once = min(BATCH_INPUTS, max(1, len(inputs) // 2))
        shuffled = [inputs[index] for index in order]
        rows, _ = await encoder.run(passing_domain(job.tenant), shuffled, params, at_once)
        claimed = (unpacked(reply.choices[index].pooled) for index in order)
        return all(
            distance(one.tolist(), other.tolist(), params.task) <= TOLERANCE
            for one, other in zip(claimed, rows, strict=True)
        )
