"""ExactReplay verifies an embedded model's reply by computing it again, and comparing every bit.

It starts from the gateway's own job, and shares only the weights with the run that it checks. So it
sees a fault in the cache, the scheduler or the sampler, and a reply that was meant for another job.
"""

import asyncio
import logging
from collections import defaultdict

from partywall.engine.background import BackgroundWork
from partywall.engine.structured_output import GrammarError
from partywall.errors import RequestError, describe_without_content
from partywall.runtimes.chat.grammar import INVALID_SCHEMA
from partywall.runtimes.embedded.embedded_runtime import EmbeddedRuntime
from partywall.runtimes.job import Job
from partywall.verification.recompute import Recomputation
from partywall.verification.verifier import CheckResult, GeneratedReply, Judgement, Suspect

_SHORT_AT_ONCE = 8
_log = logging.getLogger(__name__)


class ExactReplay:
    def __init__(self, runtime: EmbeddedRuntime) -> None:
        self._runtime = runtime
        self._tenant_locks: defaultdict[tuple[str, bool], asyncio.Lock] = defaultdict(asyncio.Lock)
        # Each replay has a cache of its own. These keep each kind to one context in all.
        self._places = {
            (urgent, short): asyncio.Semaphore(_SHORT_AT_ONCE if short else 1)
            for urgent in (False, True)
            for short in (False, True)
        }

    async def check(self, job: Job, reply: GeneratedReply, *, urgent: bool) -> Judgement:
        return Judgement(await self._replay(job, reply, urgent=urgent))

    async def reproduce(self, suspect: Suspect) -> CheckResult:
        """It suspects nothing, since each of its mismatches is proof."""
        return CheckResult.UNCHECKED

    async def _replay(self, job: Job, reply: GeneratedReply, *, urgent: bool) -> CheckResult:
        # One at a time for a tenant, so that only one of its grammars waits in memory.
        async with self._tenant_locks[job.tenant, urgent]:
            try:
                # A compiler's limits may not fall in the same place twice, so this is not redone.
                looseness = max((one.looseness for one in reply.choices.values()), default=None)
                choices = await self._runtime.make_choices(job, looseness)
            except RequestError as error:  # it was answered, and should have been refused
                at_a_limit = error.code == INVALID_SCHEMA or error.status >= 500
                return CheckResult.UNCHECKED if at_a_limit else CheckResult.MISMATCH
            again = Recomputation(self._runtime.loaded, job.generation, choices, reply.choices)
            short = again.longest * _SHORT_AT_ONCE <= self._runtime.loaded.plan.context
            async with self._places[urgent, short]:
                await self._runtime.run_in_background(job.tenant, _survivable(again), urgent=urgent)
        if again.reply is None:
            return CheckResult.UNCHECKED
        return CheckResult.MATCH if _agree(again.reply, reply) else CheckResult.MISMATCH


def _survivable(again: Recomputation) -> BackgroundWork:
    """These errors say nothing of the engine's own state, so they must not halt it."""
    try:
        yield from again.steps()
    except (MemoryError, OSError, GrammarError) as error:
        _log.error("a replay could not run: %s", describe_without_content(error))


def _agree(recomputed: GeneratedReply, claimed: GeneratedReply) -> bool:
    def counts(reply: GeneratedReply) -> tuple[int, int] | None:
        usage = reply.usage
        return (usage.prompt_tokens, usage.completion_tokens) if usage else None

    return recomputed.choices == claimed.choices and counts(claimed) in (None, counts(recomputed))
