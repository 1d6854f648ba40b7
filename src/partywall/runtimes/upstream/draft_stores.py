"""Finds a draft store that learns from one domain's replies and drafts them for another.

Such a store shows in timing: a reply that someone else has had comes in fewer steps. An honest
drafter sees only its own request, so it has as many drafts accepted the second time as the first.
"""

from partywall.audit.session import Session
from partywall.engine.sampling_params import SamplingParams
from partywall.runtimes.upstream.engine_instance import EngineInstance
from partywall.runtimes.upstream.forwarding import ChoiceRequest
from partywall.runtimes.upstream.probe_transport import ProbeTransport

_ROUNDS = 3
_REPLY_TOKENS = 48
# The penalty stops a reply from repeating itself, which would let it be drafted the first time.
_SAMPLING = SamplingParams(temperature=0, frequency_penalty=2, ignore_eos=True)


async def learns_across_domains(
    instance: EngineInstance, transport: ProbeTransport, session: Session
) -> bool | None:
    """None if others' requests got in the way of the count."""

    async def accepted_for(account: str, prompt: str) -> float:
        before = await instance.adapter.accepted_drafts() or 0
        await transport.complete(account, ChoiceRequest(prompt, _SAMPLING, _REPLY_TOKENS, False))
        return (await instance.adapter.accepted_drafts() or 0) - before

    if await instance.adapter.accepted_drafts() is None:
        return False
    for _ in range(_ROUNDS):
        prompt = session.canaries.common(12)
        first, second = [await accepted_for(account, prompt) for account in "AB"]
        if max(first, second) > 2 * _REPLY_TOKENS:
            return None
        if second < first + _REPLY_TOKENS / 4:
            return False
    return True
