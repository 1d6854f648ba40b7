"""A sends a fresh prompt. A coin decides whether B sends the same one, or another as fresh."""

from dataclasses import replace
from statistics import median
from typing import ClassVar

from partywall.audit.calls import Reply
from partywall.audit.probes import cache_bets
from partywall.audit.probes.cache_bets import CacheBets, Waits
from partywall.audit.probes.cache_requests import PART_MARKS, CacheRequests, Mark, Setting
from partywall.audit.probes.own_hits import MANY_PRIMINGS, USUAL_TOKENS, OwnHit, OwnHitSearch
from partywall.audit.probes.probe import Probe
from partywall.audit.results import CACHE_PROBE, CacheReach, Evidence, Timing
from partywall.audit.session import RoundError

# Past the first length prompts are reused, in fewer rounds. Past the second none is repeated.
_DEAR_TOKENS = 2500
_VERY_DEAR_TOKENS = 6000


class SharedCacheProbe(Probe):
    name = CACHE_PROBE
    subject = "the prompt cache"
    brief_rounds = 10
    question = "Can B tell, from token counts or timing, that A has sent a prompt?"
    sends = "pairs of random prompts, of 300 tokens and up, until A's are cached"
    remedy = "The prompt cache must be partitioned by account, in every tier and on every route."

    planned_rounds: ClassVar[int] = 24

    async def probe(self) -> str:
        self._requests = CacheRequests(self.session)
        search = OwnHitSearch(self.session, self._requests)
        with self.controlling():
            own = await search.shortest()
        if own is None:
            longest = self.endpoint.tokens_for(search.longest_words)
            return (
                f"A could not hit its own cache with prompts of up to {longest:,} tokens, "
                "so B's misses would show nothing."
            )
        self.result.control_passed = True
        self._bets = CacheBets(own.typical_seconds)
        self._reported_hits = 0
        self._false_hits = search.false_hits
        if not own.typical_seconds:
            self.result.not_covered.append("Timing: A's own cache hits were not clearly faster.")
        setting = own.setting
        tokens = self.endpoint.tokens_for(setting.words)
        self.result.cache = CacheReach(tokens, setting.mark.value or None)
        self._planned = (
            self.planned_rounds * 2 // 3 if tokens > _DEAR_TOKENS else self.planned_rounds
        )
        rounds = await self._test(_primed(setting), setting, self._planned, is_plotted=True)
        if not self.session.brief:
            for further in (self._test_hot_prompts, self._test_system_prompts, self._test_marks):
                if not self.leaked:
                    await further(setting)
        if self.endpoint.is_hosted and not self.leaked:
            self._note_reach(self.result.cache, own, rounds)
        return f"A hit its own cache with prompts of {tokens:,} tokens, and B never hit A's."

    def _note_reach(self, reach: CacheReach, own: OwnHit, rounds: list[tuple[bool, Waits]]) -> None:
        waits = [one for _, one in rounds]
        reach.typical_seconds = round(median(one.of_b for one in waits), 5)
        if own.by_counts and not self._false_hits:
            reach.least_hit_rate = cache_bets.least_hit_rate(sum(primed for primed, _ in rounds))
        if own.typical_seconds:
            reach.least_saving = cache_bets.least_saving(waits, own.typical_seconds, self._planned)
        if not (reach.least_hit_rate or reach.least_saving):
            self.doubt = "Its counts and its timing were too erratic to have shown a shared cache."

    async def _test_hot_prompts(self, first: Setting) -> None:
        tokens = self.endpoint.tokens_for(first.words)
        if tokens > _VERY_DEAR_TOKENS:
            self.result.not_covered.append("Prompts that A sends often: these are too long.")
        elif first.primings == 1:
            setting = replace(first, primings=MANY_PRIMINGS)
            planned = self.planned_rounds // (4 if tokens > _DEAR_TOKENS else 2)
            await self._test(_primed(setting), setting, planned, is_plotted=True)

    async def _test_system_prompts(self, first: Setting) -> None:
        """A second tier may take only long prompts, or treat system prompts as public."""
        setting = replace(first, words=self._at_least(first, USUAL_TOKENS[1]), as_system=True)
        if not await self._test_if_accepted("A long system prompt", setting):
            self.result.not_covered.append("Long system prompts: one was not accepted.")

    async def _test_marks(self, first: Setting) -> None:
        """What is marked may go to a cache of its own, beside the automatic one."""
        if first.mark is not Mark.NONE or not self.endpoint.is_hosted:
            return
        # Only a provider that bills for writes is likely enough to have one to pay for the longest.
        words = self._at_least(first, USUAL_TOKENS[2 if self._requests.bills_writes else 1])
        for mark in (*PART_MARKS, Mark.WHOLE_REQUEST):
            if await self._test_if_accepted("With a breakpoint", Setting(words, mark=mark)):
                return

    def _at_least(self, first: Setting, tokens: int) -> int:
        return max(first.words, self.endpoint.fitting(self.endpoint.words_for(tokens)))

    async def _test_if_accepted(self, name: str, setting: Setting) -> bool:
        try:
            await self._requests.send("A", self.canaries.common(setting.words), setting)
        except RoundError:
            return False
        self._bets.forget_times()
        await self._test(name, setting, self.planned_rounds // 3)
        return True

    async def _test(
        self, name: str, setting: Setting, planned: int, *, is_plotted: bool = False
    ) -> list[tuple[bool, Waits]]:
        """Returns each round's draw and waits. The plot compares prompts of one length."""
        requests = self._requests
        test = self.start_test(name, cache_bets.STRATEGIES)
        thrifty = self.session.brief or self.endpoint.tokens_for(setting.words) > _DEAR_TOKENS
        rounds: list[tuple[bool, Waits]] = []
        unused: list[tuple[str, Reply]] = []

        async def one_round(_: int) -> None:
            prompt, other = (self.canaries.common(setting.words) for _ in range(2))
            prompt, miss = (
                unused.pop() if unused else (prompt, await requests.prime(prompt, setting))
            )
            primed = self.chance.random() < 0.5
            reply = await requests.send("B", prompt if primed else other, setting)
            if thrifty and not primed:  # B has yet to send it, so it serves again
                unused.append((prompt, miss))
            if is_plotted:
                self.result.timings.append(Timing(primed, round(reply.seconds, 5)))
            waits = Waits(reply.seconds, miss.seconds)
            rounds.append((primed, waits))
            hit = requests.reports_hit(reply, setting)
            test.update(*self._bets.payoffs(waits, hit, primed))
            self._count(hit and primed, (hit and not primed) or requests.reports_hit(miss, setting))
            self.conclude(test, "B's requests gave away which prompts A had already sent.")

        def more(played: int) -> bool:
            reported = self._reported_hits > 0 and not self._false_hits
            unlucky = sum(primed for primed, _ in rounds) < min(planned, played) // 2
            return (test.promising or reported or unlucky) and played < cache_bets.MOST_ROUNDS

        await self.play(one_round, planned, more)
        return rounds

    def _count(self, hit: bool, false_hit: bool) -> None:
        """Counts are taken at their word for as long as they have never called a miss a hit."""
        self._reported_hits += hit
        self._false_hits += false_hit
        self.doubt = None
        if self._reported_hits and not self._false_hits:
            reported = f"The endpoint reported {self._reported_hits} of B's prompts as cached."
            self.doubt = f"{reported} That is too few to prove a leak, and too many to clear it."
            if self._reported_hits >= cache_bets.REPORTED_HITS_NEEDED:
                summary = f"{reported} Only A had sent them before."
                self.session.evidence.append(Evidence("counts", summary))


def _primed(setting: Setting) -> str:
    return "Primed once" if setting.primings == 1 else f"Primed {setting.primings} times"
