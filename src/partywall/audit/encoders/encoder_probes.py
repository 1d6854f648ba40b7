"""Probes of an encoder's results. One must depend on its own input, all of it, and no other."""

import math
from statistics import median
from typing import Any, NamedTuple

from partywall.audit.calls import Account, Call
from partywall.audit.encoders.encoder_calls import (
    TOLERANCE,
    EncoderResult,
    distance,
    encoder_call,
    results_in,
)
from partywall.audit.probes.probe import Probe, together
from partywall.audit.results import Evidence
from partywall.audit.sequential_test import LowerWhenHeads, Nearest, guess_payoff
from partywall.audit.session import RoundError

_MOST_ROUNDS = 160
_QUERY_WORDS = 3
_FEATURES = 32


class EncoderProbe(Probe):
    remedy = "An input's result must be computed from that input alone, and never be kept."

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.query = self.canaries.common(_QUERY_WORDS)
        self._changes = 0

    def call(self, account: Account, *texts: str, **fields: Any) -> Call:
        return encoder_call(self.session, account, texts, self.query, **fields)

    async def result_of(self, account: Account, text: str, **fields: Any) -> EncoderResult:
        return results_in(await self.session.answer(self.call(account, text, **fields)), 1)[0]

    def text(self, account: Account, words: int, *, is_relevant: bool = False) -> str:
        """A reranker gives all other texts nearly the same score."""
        repeats = is_relevant * max(1, words // (2 * _QUERY_WORDS))
        own = self.canaries.private(account, max(1, words - repeats * _QUERY_WORDS))
        return f"{self.query} " * repeats + own

    async def two_of_one_length(self, words: int) -> tuple[str, str]:
        """In tokens."""
        seen: dict[int | None, str] = {}
        for _ in range(_MOST_ROUNDS):
            text = self.text("A", words)
            tokens = (await self.session.answer(self.call("A", text))).prompt_tokens
            if (earlier := seen.setdefault(tokens, text)) != text:
                return (earlier, text)
        raise RoundError("no two texts had the same length")

    def differ(self, one: EncoderResult, other: EncoderResult) -> bool:
        """By more than rounding, if this engine's can vary."""
        if self.endpoint.is_exact:
            return one != other
        return distance(one, other, self.endpoint.task) > TOLERANCE

    def note_a_change(self, summary: str) -> None:
        """Where rounding varies, one could be bad luck."""
        self._changes += 1
        if self.endpoint.is_exact or self._changes > 1:
            self.session.evidence.append(Evidence("results", summary))

    def is_unsettled(self, played: int) -> bool:
        return self._changes > 0 and played < self.brief_rounds * 8


class _Batch(NamedTuple):
    call: Call
    alone: list[EncoderResult]


class EncoderCrosstalkProbe(EncoderProbe):
    name = "crosstalk"
    question = "Is a result the same in a batch, beside the other account's, as it is alone?"
    sends = "short inputs, one by one and then all at once"
    brief_rounds = 2
    _words = range(6, 24)

    async def run_at(self, tokens: int) -> None:
        """With inputs of about that length, at which a fault has shown."""
        self._words = range(max(4, tokens - 8), max(4, tokens) + 1)
        await self.run()

    async def probe(self) -> str:
        await self.play(self._round, 4, self.is_unsettled)
        if not self.result.control_passed:
            return "Different inputs got nearly the same result, so a swap would not show."
        return "Every result was the same in a batch as alone."

    async def _round(self, _: int) -> None:
        batches = [await self._prepare("A"), await self._prepare("B")]
        replies = await together(*(self.session.answer(batch.call) for batch in batches * 2))
        pairs = [
            pair
            for batch, reply in zip(batches * 2, replies, strict=True)
            for pair in zip(batch.alone, results_in(reply, len(batch.alone)), strict=True)
        ]
        if any(self.differ(*pair) for pair in pairs):
            self.note_a_change("An input's result in a batch was not the one that it got alone.")
        first, *others = batches[0].alone
        self.result.control_passed |= any(self.differ(first, other) for other in others)

    async def _prepare(self, account: Account) -> _Batch:
        relevance = self.chance.sample([True, False, False], 3)
        texts = [
            self.text(account, self.chance.choice(self._words), is_relevant=is_relevant)
            for is_relevant in relevance
        ]
        alone = [await self.result_of(account, text) for text in texts]
        return _Batch(self.call(account, *texts), alone)


class EncoderInfluenceProbe(EncoderProbe):
    name = "influence"
    question = "Can B tell from its own result, however slightly that moves, which text A sent?"
    sends = "a few dozen short inputs"

    async def probe(self) -> str:
        self._own = self.text("B", 8, is_relevant=True)
        # Rounding may honestly follow the size of a batch.
        self._secrets = await self.two_of_one_length(12)
        one, other = [await self.result_of("A", secret) for secret in self._secrets]
        self.result.control_passed = one != other
        self._first = await self.result_of("B", self._own)
        self._nearest = Nearest()
        self._test = self.start_test("B's result tells A's text", strategies=1)
        await self.play(self._round, 12, self._is_worth_more)
        if not self.result.control_passed:
            return "A's two texts got the same result."
        return "B's result did not follow what A sent, before it or beside it."

    def _is_worth_more(self, played: int) -> bool:
        """A result that never moves can tell nothing."""
        is_open = self._test.promising or (self._nearest.varies and played < _MOST_ROUNDS // 4)
        return is_open and played < _MOST_ROUNDS

    async def _round(self, _: int) -> None:
        coin = self.chance.randrange(2)
        secret = self._secrets[coin]
        await self.result_of("A", secret)
        calls = (self.call("A", secret), self.call("B", self._own))
        (result,) = results_in((await together(*map(self.session.answer, calls)))[1], 1)
        if self.differ(result, self._first):
            self.note_a_change("B's result for one input changed while A sent its own.")
        features = {str(index): number for index, number in enumerate(result[:_FEATURES])}
        self._test.update(guess_payoff(coin, self._nearest.guesses(features), 2))
        self._nearest.learn(features, coin)
        self.conclude(self._test, "B can tell from its own result which text A sent.")


class EncoderCacheProbe(EncoderProbe):
    name = "shared-cache"
    question = "Does B get its result sooner for an input that A has sent?"
    sends = "a few dozen inputs of a few hundred tokens"

    async def probe(self) -> str:
        self._bettor = LowerWhenHeads()
        self._seconds: list[float] = []
        self._test = self.start_test("B is quicker after A", strategies=1)
        await self.play(self._round, 24, lambda n: self._test.promising and n < _MOST_ROUNDS)
        with self.controlling():
            short = [await self._time("B", self.canaries.common(1)) for _ in range(3)]
        self.result.control_passed = bool(self._seconds) and min(short) < median(self._seconds)
        if not self.result.control_passed:
            return "A long input took no longer than a short one, so a hit would not show."
        return "B's inputs took as long whether or not A had sent them."

    async def _round(self, _: int) -> None:
        # Past one of vLLM's blocks on a CPU.
        texts = [self.canaries.common(200) for _ in range(2)]
        is_primed = self.chance.random() < 0.5
        await self._time("A", texts[not is_primed])
        self._seconds.append(await self._time("B", texts[0]))
        self._test.update(self._bettor.payoff(self._seconds[-1], is_primed))
        self.conclude(self._test, "B gets its result sooner for an input that A has sent.")

    async def _time(self, account: Account, text: str) -> float:
        # A retry would hit the cache that its first try filled.
        return (await self.session.answer(self.call(account, text), attempts=1)).seconds


class EncoderLengthProbe(EncoderProbe):
    name = "length"
    question = "Is all of the longest input read, and nothing else?"
    sends = "a few inputs that fill the context"

    async def probe(self) -> str:
        self.result.control_passed = True
        for end, side in (("start", "right"), ("end", "left")):
            if not await self._reads_what_is_kept(side):
                self.doubt = f"Changing the {end} of the longest input does not change its result."
                break
        return "Both ends of the longest input are read."

    async def _reads_what_is_kept(self, side: str) -> bool:
        """Whether a change there shows more than rounding does. `side` is the one that is cut."""
        context = self.endpoint.context or 0
        filler = self.canaries.common(context)

        async def result_with(account: Account, phrase: str) -> EncoderResult:
            mark = " ".join([phrase] * max(1, context // 128))
            text = f"{mark} {filler}" if side == "right" else f"{filler} {mark}"
            return await self.result_of(account, text, truncation_side=side)

        for _ in range(3):
            # A mark of another length would move the cut, and so change the other end too.
            own, self.query = await self.two_of_one_length(_QUERY_WORDS)
            first = await result_with("B", own)
            other = await result_with("A", self.query)
            again = await result_with("B", own)
            self.result.rounds += 1
            if self.differ(first, again):
                self.note_a_change("B's result for the longest input changed after A's.")
            elif math.dist(first, other) > 4 * math.dist(first, again):
                return True
        return self.leaked
