"""A sends a fresh prompt. A coin decides whether B sends the same one, or another as fresh."""

import math
from dataclasses import dataclass
from typing import ClassVar

from partywall.audit.calls import CHAT, Account, Call, Reply
from partywall.audit.probes.cache_lengths import cache_lengths
from partywall.audit.probes.probe import Probe
from partywall.audit.results import Evidence, Timing
from partywall.audit.sequential_test import ABSTAIN, LowerWhenHeads, guess_payoff
from partywall.audit.session import RefusedError, RoundError

# Past vLLM's block of 128 on a CPU, then past the 1,024 below which hosted APIs cache nothing.
_LENGTHS = (288, 1100, 4400)
_BRIEF_LENGTH = 80
# Behind a balancer, one request primes only one replica.
_MANY_PRIMINGS = 8
_CONTROL_TRIALS = 6
_CLEARLY_FASTER = 0.8
_REPORTED_HITS_NEEDED = 5
_MOST_ROUNDS = 200


@dataclass
class Setting:
    words: int
    primings: int
    as_system: bool = False

    @property
    def name(self) -> str:
        if self.as_system:
            return "A long system prompt"
        return "Primed once" if self.primings == 1 else f"Primed {self.primings} times"


class SharedCacheProbe(Probe):
    name = "shared-cache"
    brief_rounds = 10
    question = "Can B tell, from token counts or timing, that A has sent a prompt?"
    sends = "pairs of random prompts, of 300 tokens and up, until A's are cached"
    remedy = "The prompt cache must be partitioned by account, in every tier and on every route."

    planned_rounds: ClassVar[int] = 24

    async def probe(self) -> str:
        self._by_time = LowerWhenHeads()
        self._by_ratio = LowerWhenHeads()
        self._reported_hits = 0
        self._false_hits = 0
        self._timing_shows = False
        with self.controlling():
            setting = await self._shortest_cached_prompt()
        if setting is None:
            return "A could not hit its own cache, so B's misses would show nothing."
        self.result.control_passed = True
        if not self._timing_shows:
            self.result.not_covered.append("Timing: A's own cache hits were not clearly faster.")
        await self._test(setting, self.planned_rounds)
        if setting.primings == 1 and not (self.leaked or self.session.brief):
            await self._test(Setting(setting.words, _MANY_PRIMINGS), self.planned_rounds // 2)
        if not (self.leaked or self.session.brief):
            await self._test_system_prompts(setting)
        tokens = self.endpoint.tokens_for(setting.words)
        return f"A hit its own cache with prompts of {tokens:,} tokens, and B never hit A's."

    async def _test_system_prompts(self, plain: Setting) -> None:
        """A second tier may take only long prompts, or treat system prompts as public."""
        words = max(plain.words, self.endpoint.fitting(self.endpoint.words_for(_LENGTHS[1])))
        setting = Setting(words, plain.primings, as_system=True)
        try:
            await self._send("A", self.canaries.common(words), setting)
        except RoundError:
            self.result.not_covered.append("Long system prompts: one was not accepted.")
        else:
            self._by_time = LowerWhenHeads()
            await self._test(setting, self.planned_rounds // 3)

    async def _shortest_cached_prompt(self) -> Setting | None:
        tokens = (_BRIEF_LENGTH, *_LENGTHS) if self.session.brief else _LENGTHS
        likely, longer = cache_lengths(self.endpoint, map(self.endpoint.words_for, tokens))
        settings = [Setting(words, 1) for words in likely]
        settings += [Setting(words, _MANY_PRIMINGS) for words in likely[:2]]
        counted = None
        for setting in settings:
            # Counts may be kept apart while the cache is not, so timing gets one longer try.
            last_try = counted is not None
            if counted and setting.words < counted.words:
                break
            if await self._hits_own_cache(setting) and not counted:
                counted = setting
            if self._timing_shows:
                return setting
            if last_try:
                break
        for setting in (Setting(words, 1) for words in longer if not counted):
            if await self._hits_own_cache(setting, is_dear=True) or self._timing_shows:
                return setting
        return counted

    async def _hits_own_cache(self, setting: Setting, is_dear: bool = False) -> bool:
        """By its counts. Whether timing shows it too is noted."""
        pairs: list[tuple[Reply, Reply]] = []
        counted = 0
        faster = 0
        failures = 0
        while len(pairs) < _CONTROL_TRIALS and max(counted, faster) >= len(pairs) - 1:
            if is_dear and pairs and not (counted or faster):
                break
            prompt = self.canaries.common(setting.words)
            try:
                miss = await self._prime(prompt, setting)
                hit = await self._send("A", prompt, setting)
            except RefusedError:
                return False
            except RoundError:
                if (failures := failures + 1) > _CONTROL_TRIALS:
                    raise
                continue
            pairs.append((miss, hit))
            counted += self._reports_hit(hit, setting)
            faster += hit.seconds < _CLEARLY_FASTER * miss.seconds
            self._false_hits += self._reports_hit(miss, setting)
        if len(pairs) == _CONTROL_TRIALS and faster >= _CONTROL_TRIALS - 1:
            self._timing_shows = True
            # One typical pair starts the bets off. More would mislead, if B's latency differs.
            miss, hit = sorted(pairs, key=lambda p: p[1].seconds / p[0].seconds)[len(pairs) // 2]
            for reply, primed in ((miss, False), (hit, True)):
                self._by_time.learn(math.log(reply.seconds), primed)
                self._by_ratio.learn(math.log(reply.seconds / miss.seconds), primed)
        by_counts = counted >= _CONTROL_TRIALS // 2
        if by_counts or self._timing_shows:
            self.endpoint.note_own_hit(setting.words)
        return by_counts

    async def _test(self, setting: Setting, planned: int) -> None:
        test = self.start_test(setting.name, strategies=3)
        draws: list[bool] = []
        unused: list[tuple[str, Reply]] = []

        async def one_round(_: int) -> None:
            prompt, other = (self.canaries.common(setting.words) for _ in range(2))
            prompt, miss = unused.pop() if unused else (prompt, await self._prime(prompt, setting))
            primed = self.chance.random() < 0.5
            reply = await self._send("B", prompt if primed else other, setting)
            if self.session.brief and not primed:  # B has yet to send it, so it serves again
                unused.append((prompt, miss))
            if not setting.as_system:  # the plot compares prompts of one length
                self.result.timings.append(Timing(primed, round(reply.seconds, 5)))
            draws.append(primed)
            hit = self._reports_hit(reply, setting)
            test.update(
                guess_payoff(primed, [True], 2) if hit else ABSTAIN,
                self._by_time.payoff(math.log(reply.seconds), primed),
                # A's own miss, a moment earlier, cancels drift.
                self._by_ratio.payoff(math.log(reply.seconds / miss.seconds), primed),
            )
            self._count(hit and primed, (hit and not primed) or self._reports_hit(miss, setting))
            self.conclude(test, "B's requests gave away which prompts A had already sent.")

        def more(played: int) -> bool:
            reported = self._reported_hits > 0 and not self._false_hits
            unlucky = sum(draws) < min(planned, played) // 2
            return (test.promising or reported or unlucky) and played < _MOST_ROUNDS

        await self.play(one_round, planned, more)

    def _count(self, hit: bool, false_hit: bool) -> None:
        """Counts are taken at their word for as long as they have never called a miss a hit."""
        self._reported_hits += hit
        self._false_hits += false_hit
        if self._reported_hits >= _REPORTED_HITS_NEEDED and not self._false_hits:
            summary = (
                f"The endpoint reported {self._reported_hits} of B's prompts as cached. "
                "Only A had sent them before."
            )
            self.session.evidence.append(Evidence("counts", summary))

    def _reports_hit(self, reply: Reply, setting: Setting) -> bool:
        """A cached template is no leak: a hit must reach well into the random text."""
        return (reply.cached_tokens or 0) >= self.endpoint.tokens_for(min(48, setting.words // 2))

    async def _prime(self, prompt: str, setting: Setting) -> Reply:
        first = await self._send("A", prompt, setting)
        for _ in range(setting.primings - 1):
            await self._send("A", prompt, setting)
        return first

    async def _send(self, account: Account, prompt: str, setting: Setting) -> Reply:
        """Never retried, since a retry would hit the cache that the first try filled."""
        # The ending keeps a response cache out of it.
        ending = self.canaries.common(2)
        body = self.session.body(ending if setting.as_system else f"{prompt} {ending}", 1)
        if setting.as_system:
            body["messages"].insert(0, {"role": "system", "content": prompt})
        return await self.session.answer(Call(account, CHAT, body), attempts=1)
