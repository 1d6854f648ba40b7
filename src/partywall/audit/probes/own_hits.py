"""The control of the shared-cache probe: the search for a way in which A hits its own cache."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from partywall.audit.calls import Reply
from partywall.audit.probes.cache_lengths import cache_lengths
from partywall.audit.probes.cache_requests import PART_MARKS, CacheRequests, Mark, Setting
from partywall.audit.session import RefusedError, RoundError, Session

# Past vLLM's block of 128 on a CPU, then past 1,024 and 4,096, below which hosted APIs cache none.
USUAL_TOKENS = (288, 1100, 4400)
# Behind a balancer, one request primes only one replica.
MANY_PRIMINGS = 8

_BRIEF_TOKENS = 80
_TRIALS = 6
_CLEARLY_FASTER = 0.8
_WINS_NEEDED = 8
_LOSSES_ALLOWED = 2


@dataclass(frozen=True)
class OwnHit:
    setting: Setting
    by_counts: bool
    typical_seconds: tuple[float, float] | None  # of a miss and its hit, if timing shows it


class _Pair(NamedTuple):
    miss: Reply
    hit: Reply


class OwnHitSearch:
    def __init__(self, session: Session, requests: CacheRequests) -> None:
        self._session = session
        self._requests = requests
        self.false_hits = 0  # fresh prompts that were reported as cached
        self.longest_words = 0

    async def shortest(self) -> OwnHit | None:
        endpoint = self._session.endpoint
        tokens = (_BRIEF_TOKENS, *USUAL_TOKENS) if self._session.brief else USUAL_TOKENS
        likely, longer = cache_lengths(endpoint, map(endpoint.words_for, tokens))
        for index, words in enumerate(likely):
            if found := await self._try(Setting(words)) or await self._try_marks(words):
                return await self._timed_too(found, likely[index + 1 :])
        for index, words in enumerate(likely[:2]):
            if found := await self._try(Setting(words, MANY_PRIMINGS)):
                return await self._timed_too(found, likely[index + 1 : 2])
        for words in longer:
            if found := await self._try(Setting(words), is_dear=True):
                return found
        return None

    async def _timed_too(self, found: OwnHit, longer: list[int]) -> OwnHit:
        """Counts may be kept apart while the cache is not, so timing gets one more try."""
        setting = found.setting
        if longer:
            setting = replace(setting, words=longer[0])
        elif self._session.endpoint.tokens_for(setting.words) < USUAL_TOKENS[1] * 2:
            setting = replace(setting, primings=MANY_PRIMINGS)
        if found.typical_seconds or setting == found.setting:
            return found
        other = await self._try(setting)
        return other if other and other.typical_seconds else found

    async def _try_marks(self, words: int) -> OwnHit | None:
        if not self._session.endpoint.is_hosted:
            return None
        for mark in PART_MARKS:
            try:
                if found := await self._trials(Setting(words, mark=mark)):
                    return found
                break
            except RefusedError:
                continue
        found = await self._try(Setting(words, mark=Mark.WHOLE_REQUEST))
        # These requests are exact repeats, which a response cache would make faster too.
        return found if found and found.by_counts else None

    async def _try(self, setting: Setting, *, is_dear: bool = False) -> OwnHit | None:
        try:
            return await self._trials(setting, is_dear=is_dear)
        except RefusedError:
            return None

    async def _trials(self, setting: Setting, *, is_dear: bool = False) -> OwnHit | None:
        pairs = await self._pairs(setting, is_dear)
        self.longest_words = max(self.longest_words, setting.words)
        by_counts = self._counted(pairs, setting) >= _TRIALS // 2
        by_timing = _faster(pairs) >= _TRIALS - 1
        if by_timing and not by_counts and self._session.endpoint.is_hosted:
            by_timing = await self._is_faster_in_any_order(setting)
        if not (by_counts or by_timing):
            return None
        self._session.endpoint.note_own_hit(setting.words)
        miss, hit = sorted(pairs, key=lambda p: p.hit.seconds / p.miss.seconds)[len(pairs) // 2]
        return OwnHit(setting, by_counts, (miss.seconds, hit.seconds) if by_timing else None)

    async def _pairs(self, setting: Setting, is_dear: bool) -> list[_Pair]:
        """Ends at the second that shows no hit, or the first if dear, or once the rest are moot."""
        pairs: list[_Pair] = []
        failures = 0
        while len(pairs) < _TRIALS:
            prompt = self._session.canaries.common(setting.words)
            try:
                miss = await self._requests.prime(prompt, setting)
                pairs.append(_Pair(miss, await self._requests.send("A", prompt, setting)))
            except RoundError as error:
                if isinstance(error, RefusedError) or (failures := failures + 1) > _TRIALS:
                    raise
                continue
            self.false_hits += self._requests.reports_hit(miss, setting)
            counted = self._counted(pairs, setting)
            hits = max(counted, _faster(pairs))
            only_by_counts = counted >= _TRIALS // 2 and _faster(pairs) < len(pairs) - 1
            if only_by_counts or hits < len(pairs) - 1 or (is_dear and not hits):
                break
        return pairs

    async def _is_faster_in_any_order(self, setting: Setting) -> bool:
        """A second request can be faster for other reasons, and the test would then be blind."""
        session = self._session
        wins = 0
        losses = 0
        while wins < _WINS_NEEDED and losses <= _LOSSES_ALLOWED:
            primed, fresh = (session.canaries.common(setting.words) for _ in range(2))
            order = session.chance.sample([primed, fresh], 2)
            try:
                await self._requests.prime(primed, setting)
                replies = {one: await self._requests.send("A", one, setting) for one in order}
            except RoundError:
                won = False
            else:
                won = bool(_faster([_Pair(replies[fresh], replies[primed])]))
            wins += won
            losses += not won
        return wins == _WINS_NEEDED

    def _counted(self, pairs: list[_Pair], setting: Setting) -> int:
        return sum(self._requests.reports_hit(pair.hit, setting) for pair in pairs)


def _faster(pairs: list[_Pair]) -> int:
    return sum(hit.seconds < _CLEARLY_FASTER * miss.seconds for miss, hit in pairs)
