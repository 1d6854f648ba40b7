"""SequentialTest is an e-process: a test of "nothing leaks" that may be stopped at any time.

Think of it as betting. In each round the probe draws A's move at random, and bets on it from what
B saw. The e-value is the bettor's wealth, which starts at 1. Without a leak no bet gains on
average, so by Ville's inequality it ever reaches 1 / ALPHA with a probability of at most ALPHA.
That assumes nothing about the endpoint's latency.
"""

import math
from collections.abc import Collection
from statistics import median

ALPHA = 1e-8
DECISIVE = -math.log10(ALPHA)
ABSTAIN = 1.0
# With this chance, a leak that a report says would have been seen is seen.
CONFIDENCE = 0.95

# Shares of wealth staked in a round. Small ones win on rare leaks, and large ones on plain leaks.
_STAKES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 0.95, 0.99)


class SequentialTest:
    """Wealth is split evenly over the strategies and the stakes."""

    def __init__(self, strategies: int, extra_threshold: float = 0) -> None:
        """The e-value must reach 10 ** extra_threshold times the usual."""
        self._threshold = DECISIVE + extra_threshold
        self._logs = [[0.0] * len(_STAKES) for _ in range(strategies)]
        self.history: list[float] = []  # log10 of the e-value, after each round

    @property
    def log10_e_value(self) -> float:
        return self.history[-1] if self.history else 0.0

    @property
    def rejects(self) -> bool:
        """Whether it has shown a leak."""
        return self.log10_e_value >= self._threshold

    @property
    def promising(self) -> bool:
        """Whether rounds beyond the plan may be worth their cost."""
        return self.log10_e_value >= 0.7

    def update(self, *payoffs: float) -> None:
        """Given what a stake of 1 returned in this round, under each strategy."""
        for logs, payoff in zip(self._logs, payoffs, strict=True):
            for index, stake in enumerate(_STAKES):
                logs[index] += math.log10(1 - stake + stake * payoff)
        every = [log for logs in self._logs for log in logs]
        most = max(every)
        self.history.append(most + math.log10(sum(10 ** (x - most) for x in every) / len(every)))


def guess_payoff(truth: object, guesses: Collection[object], possible: int) -> float:
    """For a truth drawn evenly from `possible` values, of which the guesses are some."""
    if not guesses:
        return ABSTAIN
    return possible / len(guesses) if truth in guesses else 0.0


class LowerWhenHeads:
    """Bets that a number is lower when a fair coin fell heads, and more when it is far lower."""

    _MEMORY = 16  # a short one follows drift

    def __init__(self) -> None:
        self._seen: dict[bool, list[float]] = {True: [], False: []}

    def learn(self, value: float, heads: bool) -> None:
        self._seen[heads].append(value)

    def payoff(self, value: float, heads: bool) -> float:
        confidence = self._confidence(value)
        self.learn(value, heads)
        return 1 + (confidence if heads else -confidence)

    def _confidence(self, value: float) -> float:
        """From -1 to 1. It must be fixed before the coin is looked at."""
        lows, highs = (self._seen[side][-self._MEMORY :] for side in (True, False))
        if not lows or not highs:
            return 0.0
        low = median(lows)
        high = median(highs)
        spread = median([abs(x - low) for x in lows] + [abs(x - high) for x in highs])
        return max(-1.0, min(1.0, ((low + high) / 2 - value) / (spread + 1e-9)))


class Nearest:
    """Guesses the label of the most similar earlier observation."""

    def __init__(self) -> None:
        self._seen: list[tuple[dict[str, float], int]] = []

    @property
    def varies(self) -> bool:
        return any(features != self._seen[0][0] for features, _ in self._seen)

    def learn(self, features: dict[str, float], label: int) -> None:
        self._seen.append((features, label))

    def guesses(self, features: dict[str, float]) -> set[int]:
        distances = [(_distance(features, other), label) for other, label in self._seen]
        least = min((distance for distance, _ in distances), default=0)
        return {label for distance, label in distances if distance == least}


def _distance(one: dict[str, float], other: dict[str, float]) -> float:
    return math.fsum(abs(one.get(key, 0) - other.get(key, 0)) for key in one.keys() | other.keys())
