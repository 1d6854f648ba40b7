"""A quick test of a cache whose hit counts can be believed, such as that of one's own engine."""

import enum

from partywall.audit.calls import CHAT, Account, Call
from partywall.audit.probes.cache_lengths import cache_lengths
from partywall.audit.session import RefusedError, RoundError, Session

# In words: past vLLM's block on a CPU, then past the large blocks of hybrid models.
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
    """Grows the prompt until A hits its own cache, and notes that length on the endpoint."""
    endpoint = session.endpoint
    # Hits on a template that has not been measured could pass for hits on another's text.
    if not endpoint.counts_tokens:
        return Partition.UNCOUNTED
    check = _Check(session, route, rounds, primings)
    usual = [_SHORT] if endpoint.caches_short_prompts else _LENGTHS[: 2 if session.brief else 3]
    likely, longer = cache_lengths(endpoint, usual)
    for words in (*likely, *longer):
        # Some engines give a count only with a hit, so having seen none is no reason to stop.
        doubtful = words in longer or (words != likely[0] and not check.counted)
        try:
            if doubtful and not await check.is_cached(words):
                continue
        except RefusedError:
            break
        if found := await check.at(words):
            return found
    return Partition.UNCACHED if check.counted else Partition.UNCOUNTED


class _Check:
    def __init__(self, session: Session, route: str, rounds: int, primings: int) -> None:
        self._session = session
        self._route = route
        self._rounds = rounds
        self._primings = primings
        self._clean = 0
        self._failures = 0
        self.counted = False

    async def is_cached(self, words: int) -> bool:
        prompt = self._session.canaries.common(words)
        try:
            await self._hits("A", prompt)
            return await self._hits("A", prompt)
        except RefusedError:
            raise
        except RoundError:
            return True  # it may be: the full check allows for failures

    async def at(self, words: int) -> Partition | None:
        session = self._session
        for _ in range(2 if session.brief else _TRIES_AT_EACH_LENGTH + self._rounds - 1):
            prompt = session.canaries.common(words)
            try:
                for _ in range(self._primings):
                    await self._hits("A", prompt)
                if own := await self._hits("A", prompt):
                    session.endpoint.note_own_hit(words)
                # Both move on, so that a second tier of the cache, if any, comes into play.
                await self._hits("A", session.canaries.common(8))
                await self._hits("B", session.canaries.common(8))
                if await self._hits("B", prompt):
                    return Partition.SHARED
            except RoundError:
                self._failures += 1
                if self._failures == _TRIES_AT_EACH_LENGTH:
                    raise
                own = False
            self._clean += own
            if self._clean == self._rounds:
                return Partition.APART
            if not own:
                await session.sleep(session.chance.uniform(0, 0.3))
        return None

    async def _hits(self, account: Account, prompt: str) -> bool:
        session = self._session
        endpoint = session.endpoint
        is_chat = self._route == CHAT
        prompt = f"{prompt} {session.canaries.common(2)}"
        body = session.body(prompt, 1) if is_chat else session.text_body(prompt, 1)
        body["stream"] = bool(self._clean % 2)
        if body["stream"] and endpoint.streams_usage:
            body["stream_options"] = {"include_usage": True}
        # A retry would hit the cache that its first try filled.
        reply = await session.answer(Call(account, self._route, body), attempts=1)
        self.counted |= reply.cached_tokens is not None
        return (reply.cached_tokens or 0) >= (endpoint.template_tokens if is_chat else 0) + 24
