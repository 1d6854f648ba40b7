"""The shared-cache probe's sequential test: its bets, when it stops, and what it can detect."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from partywall.audit.sequential_test import (
    ABSTAIN,
    CONFIDENCE,
    LowerWhenHeads,
    SequentialTest,
    guess_payoff,
)

STRATEGIES = 3
REPORTED_HITS_NEEDED = 5
MOST_ROUNDS = 200

_SAVINGS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_REPLAYS = 40


class Waits(NamedTuple):
    of_b: float
    of_a: float  # A's own miss, a moment earlier, which cancels drift


class CacheBets:
    def __init__(self, typical_seconds: tuple[float, float] | None) -> None:
        """One typical miss and hit of A's start it off. More would mislead, if B's differ."""
        self._by_time = LowerWhenHeads()
        self._by_ratio = LowerWhenHeads()
        if typical_seconds:
            for seconds, primed in zip(typical_seconds, (False, True), strict=True):
                self._by_time.learn(math.log(seconds), primed)
                self._by_ratio.learn(math.log(seconds / typical_seconds[0]), primed)

    def forget_times(self) -> None:
        """For prompts of another length."""
        self._by_time = LowerWhenHeads()

    def payoffs(self, waits: Waits, reported_hit: bool, primed: bool) -> tuple[float, ...]:
        return (
            guess_payoff(primed, [True], 2) if reported_hit else ABSTAIN,
            self._by_time.payoff(math.log(waits.of_b), primed),
            self._by_ratio.payoff(math.log(waits.of_b / waits.of_a), primed),
        )


def least_hit_rate(primed_rounds: int) -> float:
    """The least share of reported hits that would be caught, given this many chances.

    One hit prolongs the test, and the rest must then come before it ends.
    """
    later = max(MOST_ROUNDS // 2 - primed_rounds, primed_rounds // 2)
    for rate in (percent / 100 for percent in range(1, 100)):
        too_few = sum(
            math.comb(later, hits) * rate**hits * (1 - rate) ** (later - hits)
            for hits in range(REPORTED_HITS_NEEDED - 1)
        )
        if (1 - (1 - rate) ** primed_rounds) * (1 - too_few) >= CONFIDENCE:
            return rate
    return 1.0


def least_saving(
    waits: Sequence[Waits], typical_seconds: tuple[float, float], planned: int
) -> float | None:
    """The least share of B's wait that a hit must save to be caught. None: no saving would do.

    It replays the test on waits drawn from those that were measured, with that saving planted.
    """
    chance = random.Random(0)

    def is_caught(saving: float) -> bool:
        bets = CacheBets(typical_seconds)
        test = SequentialTest(STRATEGIES)
        for played in range(MOST_ROUNDS):
            if test.rejects or (played >= planned and not test.promising):
                break
            of_b, of_a = chance.choice(waits)
            primed = chance.random() < 0.5
            test.update(*bets.payoffs(Waits(of_b * (1 - saving * primed), of_a), False, primed))
        return test.rejects

    for saving in _SAVINGS:
        misses = 0
        for _ in range(_REPLAYS):
            misses += not is_caught(saving)
            if misses > round(_REPLAYS * (1 - CONFIDENCE)):
                break
        else:
            return saving
    return None
