"""Rescoring verifies an upstream engine's reply by having an engine score it again, from scratch.

Honest logprobs differ a little, and a tenant may find a prompt on which they differ more. So a
mismatch here is only a suspicion: watch/suspicions.py decides what follows from it.
"""

import asyncio
import logging
from collections import defaultdict
from contextlib import nullcontext

from partywall.runtimes.events import Shape, Trace
from partywall.runtimes.job import Job
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.score_distance import as_generated, distances, excess
from partywall.runtimes.upstream.scorer import Scorer
from partywall.runtimes.upstream.upstream_runtime import UpstreamRuntime
from partywall.verification.verifier import CheckResult, GeneratedReply, Judgement, Suspect

_ROUNDS = 6
# One could be the sentinel's own bad luck.
_MISMATCHES_THAT_CONVICT = 2
_log = logging.getLogger(__name__)


class Rescoring:
    def __init__(self, runtime: UpstreamRuntime) -> None:
        self._runtime = runtime
        self._tenant_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def check(self, job: Job, reply: GeneratedReply, *, urgent: bool) -> Judgement:
        if (traced := reply.traced) is None:
            return Judgement(CheckResult.UNCHECKED)
        async with nullcontext() if urgent else self._tenant_locks[job.tenant]:
            results = await asyncio.gather(*(self._check(traced.replica, t) for t in traced.traces))
        for trace, result in zip(traced.traces, results, strict=True):
            if trace and result is CheckResult.MISMATCH:
                sizes = (len(trace.prompt), trace.cached_tokens, len(trace.reply))
                shape = Shape(*sizes, job.generation.n, job.generation.stream)
                return Judgement(result, Suspect(traced.replica, shape))
        whole = CheckResult.UNCHECKED not in results
        return Judgement(CheckResult.MATCH if whole else CheckResult.UNCHECKED)

    async def reproduce(self, suspect: Suspect) -> CheckResult:
        replica, shape = suspect
        rounds: list[list[CheckResult]] = []
        for _ in range(_ROUNDS):
            try:
                traces = await self._runtime.scorers(replica)[0].imitate(shape)
            except EngineError as error:
                _log.error("%s could not be probed: %s", replica, error)
                return CheckResult.UNCHECKED
            rounds.append(await asyncio.gather(*(self._check(replica, one) for one in traces)))
            if sum(CheckResult.MISMATCH in one for one in rounds) == _MISMATCHES_THAT_CONVICT:
                return CheckResult.MISMATCH
        whole = not any(CheckResult.UNCHECKED in one for one in rounds)
        return CheckResult.MATCH if whole else CheckResult.UNCHECKED

    async def _check(self, replica: str, trace: Trace | None) -> CheckResult:
        if trace is None:
            return CheckResult.UNCHECKED
        try:
            own, *others = self._runtime.scorers(replica)
            result = await _compare(trace, own, others[0] if others else own)
        except EngineError as error:
            _log.error("a reply from %s could not be scored: %s", replica, error)
            return CheckResult.UNCHECKED
        if result is CheckResult.MATCH:
            own.note_a_match(len(trace.prompt))
        return result


async def _compare(trace: Trace, own: Scorer, other: Scorer) -> CheckResult:
    noise = max(own.noise, other.noise)
    found = own.distances(trace, first := await other.score(trace))
    if not found and len(trace.logprobs) < len(trace.reply):
        return CheckResult.UNCHECKED
    if excess(found, noise) <= 1:
        return CheckResult.MATCH
    second = await other.score(trace)
    # A fault can strike a scoring too. Then each reads other leftovers, and the two disagree.
    between = distances(as_generated(trace, first), second, shaped=False)
    confirmed = max(excess(own.distances(trace, second), noise), excess(between, noise)) > 1
    return CheckResult.MISMATCH if confirmed else CheckResult.MATCH
