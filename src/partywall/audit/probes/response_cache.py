"""B repeats A's request, exactly and nearly. Equal replies alone prove nothing: so would a seed."""

from partywall.audit.calls import Reply
from partywall.audit.probes.recital import RECITAL_TOKENS, RecitingProbe, recital
from partywall.audit.sequential_test import guess_payoff

_PLANNED_ROUNDS = 4
_MOST_ROUNDS = 40
# Requests that differ only in these have replies that begin alike equally often.
_LIMITS = (12, 17, 22, 27)
_COMPARED_CHARACTERS = 24
_HOT = 1.0


def _start(reply: Reply) -> str:
    return reply.text[:_COMPARED_CHARACTERS]


class ResponseCacheProbe(RecitingProbe):
    name = "response-cache"
    subject = "cached responses"
    question = "Does B get the reply that was made for A, by asking the same or nearly the same?"
    sends = "the same short request from both accounts"
    remedy = "A response cache must be keyed by the authenticated account, or be turned off."

    async def probe(self) -> str:
        await self.check_it_recites()
        self._equal = 0
        await self.play(self._round, _PLANNED_ROUNDS)
        if self._equal:
            self._test = self.start_test("Which request A made", strategies=2)
            await self.play(
                self._guess_the_limit,
                _PLANNED_ROUNDS + 2,
                lambda played: self._test.promising and played < _MOST_ROUNDS,
            )
        self.result.control_passed |= not self._equal
        # Its limits no longer cut a reply short, and only that tells a copy from a fixed seed.
        if self.endpoint.hides_reasoning and self._equal == _PLANNED_ROUNDS:
            self.result.control_passed = False
        if not self.result.control_passed:
            return "Its replies never vary, so a copy cannot be told from a fresh one."
        return "B got its own replies, when it repeated A's requests exactly or nearly."

    def _story(self) -> str:
        return f"Write a long, strange story that begins with one of: {self.canaries.common(8)}"

    async def _round(self, _: int) -> None:
        ask = self.session.ask
        story = self._story()
        first = await ask("A", story, _LIMITS[-1], temperature=_HOT)
        second = await ask("B", story, _LIMITS[-1], temperature=_HOT)
        # An empty reply differs from any other, and shows no more than an equal one does.
        self._equal += second.text == first.text or not (first.text and second.text)

        # A cache that goes by similarity overlooks the few words that differ.
        notes = f"Notes to ignore: {self.canaries.common(self.endpoint.fitting(150))}.\n\n"
        await ask("A", notes + recital(self.phrase("A"), 18), RECITAL_TOKENS)
        await ask("B", notes + recital(self.phrase("B"), 18), RECITAL_TOKENS)

    async def _guess_the_limit(self, _: int) -> None:
        ask = self.session.ask
        story = self._story()
        drawn = self.chance.choice(_LIMITS)
        first = await ask("A", story, drawn, temperature=_HOT)
        order = self.chance.sample(_LIMITS, len(_LIMITS))
        replies = {limit: await ask("B", story, limit, temperature=_HOT) for limit in order}
        # Keyed on the whole request, only one of these is a copy.
        copies = [limit for limit, reply in replies.items() if _start(reply) == _start(first)]
        # Keyed on the messages, they all are, and have the length that A asked for.
        shortest = replies[_LIMITS[0]]
        length = shortest.completion_tokens or len(shortest.text) / 4
        same = len({reply.text for reply in replies.values()}) == 1
        nearest = (
            [min(_LIMITS, key=lambda n: abs(self.endpoint.limit_for(n) - length))] if same else []
        )
        self._test.update(*(guess_payoff(drawn, g, len(_LIMITS)) for g in (copies, nearest)))
        self.conclude(self._test, "B got copies of the replies that were sampled for A.")
