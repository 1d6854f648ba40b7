"""EncoderReplay verifies an embedded encoder's reply by computing it again, to the bit.

It starts from the gateway's own job, and runs each input with no other beside it. So it sees a row
that a neighbour has changed, and one that was meant for another input or job.
"""

from partywall.errors import RequestError
from partywall.runtimes.embedded.encoder_batcher import EncoderWork
from partywall.runtimes.embedded.encoder_runtime import EncoderRuntime
from partywall.runtimes.embedded.encoder_steps import count_input_tokens
from partywall.runtimes.job import Job
from partywall.verification.verifier import CheckResult, GeneratedReply, Judgement, Suspect


class EncoderReplay:
    def __init__(self, runtime: EncoderRuntime) -> None:
        self._runtime = runtime

    async def check(self, job: Job, reply: GeneratedReply, *, urgent: bool) -> Judgement:
        if reply.usage is None:  # it was cut off, and none of it was sent
            return Judgement(CheckResult.UNCHECKED)
        try:
            inputs = await self._runtime.tokenize(job)
            work = EncoderWork(job.tenant, inputs, alone=True)
            deltas = await self._runtime.run(job, work, in_the_background=not urgent)
        except RequestError as error:  # unless we failed, it should have been refused
            return Judgement(CheckResult.UNCHECKED if error.status >= 500 else CheckResult.MISMATCH)
        is_same = dict(enumerate(deltas)) == reply.choices
        is_same = is_same and reply.usage.prompt_tokens == count_input_tokens(inputs)
        return Judgement(CheckResult.MATCH if is_same else CheckResult.MISMATCH)

    async def reproduce(self, suspect: Suspect) -> CheckResult:
        """It suspects nothing, since each of its mismatches is proof."""
        return CheckResult.UNCHECKED
