"""A quick test of a cache whose hit counts can be believed, such as that of one's own engine."""

import enum

from partywall.audit.calls import CHAT, Account, Call
from partywall.audit.session import RoundError, Session

# Past vLLM's block on a CPU, then past the large blocks of hybrid models.
_LENGTHS = (200, 1300, 4400)
_SHORT = 48
_CLEAN_ROUNDS = 2
_TRIES_AT_EACH_LENGTH = 4


class Partition(enum.Enum):
    APART = enum.auto()
    SHARED = enum.auto()
    UNCACHED = enum.auto()  # A never hit its own cache
    UNCOUNTED = enum.auto()


async def check_partition(
    session: Session, route: str, rounds: int = _CLEAN_ROUNDS, primings: int = 1
) -> Partition:
    endpoint = session.endpoint
    # Hits on a template that has not been measured could pass for hits on another's text.
    if not endpoint.counts_tokens:
        return Partition.UNCOUNTED
    canaries = session.canaries
    counted = False
    clean = 0
    failures = 0

    async def hits(account: Account, prompt: str, stream: bool) -> bool:
        nonlocal counted
        prompt = f"{prompt} {canaries.common(2)}"
        body = session.body(prompt, 1) if route == CHAT else session.text_body(prompt, 1)
        body["stream"] = stream
        if stream and endpoint.streams_usage:
            body["stream_options"] = {"include_usage": True}
        # A retry would hit the cache that its first try filled.
        reply = await session.answer(Call(account, route, body), attempts=1)
        counted |= reply.cached_tokens is not None
        template = endpoint.template_tokens if route == CHAT else 0
        return (reply.cached_tokens or 0) >= template + 24

    lengths = [_SHORT] if endpoint.caches_short_prompts else _LENGTHS[: 2 if session.brief else 3]
    for words in sorted(set(map(endpoint.fitting, lengths))):
        for _ in range(2 if session.brief else _TRIES_AT_EACH_LENGTH + rounds - 1):
            prompt = canaries.common(words)
            stream = bool(clean % 2)
            try:
                for _ in range(primings):
                    await hits("A", prompt, stream)
                own = await hits("A", prompt, stream)
                # Both move on, so that a second tier of the cache, if any, comes into play.
                await hits("A", canaries.common(8), stream)
                await hits("B", canaries.common(8), stream)
                if await hits("B", prompt, stream):
                    return Partition.SHARED
            except RoundError:
                if (failures := failures + 1) == _TRIES_AT_EACH_LENGTH:
                    raise
                own = False
            if (clean := clean + own) == rounds:
                return Partition.APART
            if not own:
                await session.sleep(session.chance.uniform(0, 0.3))
        if not counted:
            return Partition.UNCOUNTED
    return Partition.UNCACHED
