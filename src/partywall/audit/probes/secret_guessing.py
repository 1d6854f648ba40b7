"""Tests whether B's fixed requests give away which of a few secrets A has just sent.

It is sound only if nothing but content follows the draw. So the secrets have equal token counts,
and A ends before B begins. Fresh words in front make the engine compute a secret each time.
"""

import math
from collections import defaultdict
from collections.abc import Awaitable, Callable

from partywall.audit.calls import Reply
from partywall.audit.probes.probe import Probe
from partywall.audit.probes.recital import PHRASE_WORDS, repeated
from partywall.audit.sequential_test import Nearest, SequentialTest, guess_payoff

SECRETS = 4
_PLANNED_ROUNDS = SECRETS + 8
_ROUNDS_IF_IT_VARIES = 32
_MOST_ROUNDS = 120
# Where a word is several tokens, few secrets have the same count.
_MOST_CANDIDATES = 24 * SECRETS

# Sends A's secret, and returns B's replies to the same requests as in every other round.
Trial = Callable[[str], Awaitable[list[Reply]]]


def _features(reply: Reply) -> list[dict[str, float]]:
    """The first token shows the faintest pull. Later ones show faults that wait for decoding."""
    chances = [
        {f"{position}:{token}": math.exp(min(0.0, logprob) / 4) for token, logprob in top.items()}
        for position, top in enumerate(reply.candidates)
    ]
    words = dict.fromkeys(reply.text.split(), 1.0)
    return [chances[0] if chances else {}, words | {k: v for c in chances for k, v in c.items()}]


class SecretGuessing:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._secrets: list[str] = []
        self.varied = False  # whether B ever got two different replies to one request

    def afresh(self, secret: str) -> str:
        # With no space before it, a random first word could be any number of tokens.
        return f"The {self._probe.canaries.common(2)} {secret}"

    async def choose_secrets(self, tokens: int) -> bool:
        """Finds secrets whose prompts all have the same count, as near to `tokens` as can be."""
        probe = self._probe
        words = probe.endpoint.words_for(tokens) - 3
        opening = self.afresh("")
        by_count = defaultdict(list)
        for _ in range(_MOST_CANDIDATES if probe.endpoint.counts_tokens else 0):
            secret = repeated(probe.canaries.private("A", PHRASE_WORDS), max(words, PHRASE_WORDS))
            reply = await probe.session.ask("A", opening + secret, 1)
            by_count[reply.prompt_tokens].append(secret)
            if reply.prompt_tokens and len(by_count[reply.prompt_tokens]) == SECRETS:
                self._secrets = by_count[reply.prompt_tokens]
                return True
        return False

    async def run(self, name: str, trial: Trial, requests: int) -> SequentialTest:
        probe = self._probe
        test = probe.start_test(name, strategies=2 * requests)
        is_repeatable = probe.endpoint.takes_temperature or probe.endpoint.top_logprobs > 0
        guessers = [Nearest() for _ in range(2 * requests)]

        async def one_round(number: int) -> None:
            learning = number < SECRETS
            drawn = number if learning else probe.chance.randrange(SECRETS)
            replies = await trial(self._secrets[drawn])
            seen = list(zip(guessers, (f for r in replies for f in _features(r)), strict=True))
            if not learning:
                test.update(*(guess_payoff(drawn, g.guesses(f), SECRETS) for g, f in seen))
            for guesser, features in seen:
                guesser.learn(features, drawn)

        def more(played: int) -> bool:
            if test.rejects or played >= _MOST_ROUNDS:
                return False
            # Sampled replies always vary, and more rounds of them would show no faint pull.
            varies = is_repeatable and any(guesser.varies for guesser in guessers)
            self.varied |= varies
            return test.promising or (varies and played < _ROUNDS_IF_IT_VARIES)

        await probe.play(one_round, _PLANNED_ROUNDS, more)
        return test
