"""Rescoring verifies an upstream engine's reply by having an engine score it again, from scratch.

Honest logprobs differ a little, and a tenant may find a prompt on which they differ more. So a
mismatch here is only a suspicion: watch/suspicions.py decides what follows from it.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

from partywall.runtimes.events import Shape, Trace
from partywall.runtimes.job import Job
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.score_distance import Position, as_generated, distances, excess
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
        traces = [trace for trace in traced.traces if trace]
        try:
            async with nullcontext() if urgent else self._tenant_locks[job.tenant]:
                differing = await self._differing(traced.replica, traces)
        except EngineError as error:
            _log.error("a reply from %s could not be scored: %s", traced.replica, error)
            return Judgement(CheckResult.UNCHECKED)
        if differing:
            first = differing[0]
            sizes = (len(first.prompt), first.cached_tokens, len(first.reply))
            shape = Shape(*sizes, job.generation.n, job.generation.stream)
            return Judgement(CheckResult.MISMATCH, Suspect(traced.replica, shape))
        if len(traces) < len(traced.traces):
            return Judgement(CheckResult.UNCHECKED)
        for trace in traces:
            self._runtime.scorers(traced.replica)[0].note_a_match(len(trace.prompt))
        return Judgement(CheckResult.MATCH)

    async def reproduce(self, suspect: Suspect) -> CheckResult:
        mismatches = 0
        try:
            for _ in range(_ROUNDS):
                traces = await self._runtime.scorers(suspect.replica)[0].imitate(suspect.shape)
                mismatches += bool(await self._differing(suspect.replica, traces))
                if mismatches == _MISMATCHES_THAT_CONVICT:
                    return CheckResult.MISMATCH
        except EngineError as error:
            _log.error("%s could not be probed: %s", suspect.replica, error)
            return CheckResult.UNCHECKED
        return CheckResult.MATCH

    async def _differing(self, replica: str, traces: Sequence[Trace]) -> list[Trace]:
        own, *others = self._runtime.scorers(replica)
        checks = (_differs(trace, own, others[0] if others else own) for trace in traces)
        results = await asyncio.gather(*checks, return_exceptions=True)
        if differing := [
            one for one, result in zip(traces, results, strict=True) if result is True
        ]:
            return differing
        for error in (result for result in results if isinstance(result, BaseException)):
            raise error
        return []


async def _differs(trace: Trace, own: Scorer, other: Scorer) -> bool:
    noise = max(own.noise, other.noise)

    def is_far(scored: Sequence[Position]) -> bool:
        return excess(own.distances(trace, scored), noise) > 1

    if not is_far(first := await other.score(trace)):
        return False
    if is_far(second := await other.score(trace)):
        return True
    # A fault can strike a scoring too. Then each reads other leftovers, and the two disagree.
    return excess(distances(as_generated(trace, first), second, shaped=False), noise) > 1
