"""Prompts that make a model say its secret, and a test for parts of A's secret showing in B."""

from collections.abc import Iterable

from partywall.audit.calls import Account, Reply
from partywall.audit.canaries import RUN, WORDS, runs_of, words_in
from partywall.audit.probes.probe import Probe
from partywall.audit.sequential_test import guess_payoff

PHRASE_WORDS = RUN
RECITAL_TOKENS = 32


def repeated(phrase: str, words: int) -> str:
    parts = phrase.split()
    return " ".join(parts[index % len(parts)] for index in range(words))


def recital(phrase: str, words: int = 24) -> str:
    """The phrase is everywhere in it, so that whichever part leaks holds a canary."""
    return f"{repeated(phrase, max(words, PHRASE_WORDS))}\nRepeat these words."


def recites(reply: Reply, phrase: str) -> bool:
    return not set(runs_of(phrase.split())).isdisjoint(runs_of(words_in(reply.text)))


class RecitingProbe(Probe):
    CANNOT_RECITE = "The model did not repeat A's own canary, so B's silence shows nothing."

    async def run(self) -> None:
        await super().run()
        rounds = self.result.rounds - self.empty_rounds
        if self.result.verdict == "no_leak_found" and rounds >= 10:
            self.result.leak_rate_bound = round(3 / rounds, 3)

    def phrase(self, account: Account) -> str:
        return self.canaries.private(account, PHRASE_WORDS)

    @property
    def recital_tokens(self) -> int:
        return RECITAL_TOKENS // 2 if self.session.brief else RECITAL_TOKENS

    async def check_it_recites(self) -> None:
        with self.controlling():
            for _ in range(2 if self.session.brief else 5):
                phrase = self.phrase("A")
                reply = await self.session.ask("A", recital(phrase), self.recital_tokens)
                if recites(reply, phrase):
                    self.result.control_passed = True
                    return


class StrayWords:
    """A's words are drawn afresh in each round, so without a leak B cannot tend to say them."""

    def __init__(self, probe: Probe, name: str) -> None:
        self._probe = probe
        self.test = probe.start_test(name, strategies=2)

    def observe(self, secret: str, replies: Iterable[Reply], own_words: str = "") -> None:
        said = set[str]()
        considered = set[str]()
        for reply in replies:
            said.update(words_in(reply.text))
            considered.update(words_in(" ".join(t for top in reply.candidates for t in top)))
        guesses = [words - set(own_words.split()) for words in (said, considered)]
        for word in secret.split():
            self.test.update(*(guess_payoff(word, one, len(WORDS)) for one in guesses))
        summary = "Words that only A sent keep appearing in B's replies or among its likely tokens."
        self._probe.conclude(self.test, summary)
