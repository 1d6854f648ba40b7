"""Two probes that the audit lacks, since they rest on what only an operator can know."""

from partywall.audit.calls import CHAT, TEXT, Account, Call
from partywall.audit.encoders.encoder_probes import EncoderCrosstalkProbe
from partywall.audit.probes.partition import Partition, check_partition
from partywall.audit.results import Evidence, ProbeResult
from partywall.audit.session import Session
from partywall.runtimes.events import Shape
from partywall.store.model_store import SAME_SHAPE

PARTITION = "partition"

_ACCOUNTS_IN_TURN: tuple[Account, ...] = ("A", "B", "A", "B")
_TOKEN_IDS = range(3, 256)  # every vocabulary has these
_MOST_REPLY_TOKENS = 256


async def probe_the_partition(session: Session) -> ProbeResult:
    """Believes the engine's counts of cache hits. In brief, it tries one of the two routes."""
    routes = [session.chance.choice([CHAT, TEXT])] if session.brief else [CHAT, TEXT]
    rounds = 1 if session.brief else 4
    found = {await check_partition(session, route, rounds, primings=4) for route in routes}
    evidence = session.take_evidence()
    if Partition.SHARED in found:
        evidence.append(Evidence("counts", "One domain hit another's cache."))
    apart = found == {Partition.APART}
    if evidence:
        return ProbeResult(PARTITION, "", "leak", evidence[0].summary, apart, evidence=evidence)
    if apart:
        summary = "A hit its own cache, and B missed it."
        return ProbeResult(PARTITION, "", "no_leak_found", summary, control_passed=True)
    return ProbeResult(PARTITION, "", "skipped", "A could not be seen to hit its own cache.")


async def probe_at_a_shape(session: Session, shape: Shape) -> ProbeResult:
    """For completions, it only sends the requests. The engine, or a replay, must judge them."""
    if session.endpoint.task != "generate":
        result = ProbeResult("crosstalk", "")
        await EncoderCrosstalkProbe(session, result).run_at(shape.prompt_tokens)
        return result
    context = session.endpoint.context or shape.prompt_tokens + 1
    length = max(1, min(shape.prompt_tokens, context - 1))
    reply_tokens = max(1, min(shape.reply_tokens, context - length, _MOST_REPLY_TOKENS))
    fields = {"n": shape.choices, "stream": shape.stream, "ignore_eos": True}
    for account in _ACCOUNTS_IN_TURN:
        prompt = session.chance.choices(_TOKEN_IDS, k=length)
        if shape.cached_tokens:
            start = {"prompt": prompt[: shape.cached_tokens]}
            await session.answer(Call(account, TEXT, session.text_body("", 1) | start))
        body = session.text_body("", reply_tokens) | fields | {"prompt": prompt}
        body.pop("logprobs", None)
        await session.answer(Call(account, TEXT, body))
    summary = f"Prompts of {length} tokens were answered."
    return ProbeResult(SAME_SHAPE, "", "no_leak_found", summary, control_passed=True)
