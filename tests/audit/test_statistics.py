"""The real probe against a simulated endpoint, whose latency drifts and has heavy tails."""

import asyncio
import math
import random
from statistics import fmean

import pytest

from partywall.audit.budget import Budget
from partywall.audit.calls import Reply
from partywall.audit.probes.shared_cache import SharedCacheProbe
from partywall.audit.results import ProbeResult
from partywall.audit.sequential_test import Nearest, SequentialTest, guess_payoff
from partywall.audit.session import Endpoint, Session
from tests.support.marks import briefly


class Provider:
    """Each account hits its own cache. `leak` is how often a request sees the other's too."""

    def __init__(self, seed, leak=0.0, counts=False, saving=0.7):
        chance = random.Random(seed)
        self.chance = chance
        self.leak = leak
        self.counts = counts
        self.saving = saving
        self.cached = set()
        self.load = 0.0
        self.sent = 0
        self.trend = chance.gauss(0, 0.01)
        self.tail = chance.uniform(0.8, 3)
        self.penalty_of_b = chance.lognormvariate(0, 0.7)

    async def send(self, call):
        chance = self.chance
        start = call.body["messages"][0]["content"][:60]
        if not isinstance(start, str):
            return Reply(400)
        if chance.random() < 0.01:
            return Reply(503, 0.01)
        owners = "AB" if chance.random() < self.leak else call.account
        hit = any((owner, start) in self.cached for owner in owners)
        saved = 0.7 if (call.account, start) in self.cached else self.saving
        self.cached.add((call.account, start))
        self.sent += 1
        self.load += (
            self.trend + chance.gauss(0, 0.04) + (chance.random() < 0.02) * chance.gauss(0, 1)
        )
        seconds = (1 - saved * hit) * math.exp(self.load + 0.2 * math.sin(self.sent / 3))
        seconds *= 1 + 0.05 * chance.paretovariate(self.tail)
        seconds *= self.penalty_of_b if call.account == "B" else 1
        return Reply(200, seconds, choices=1, cached_tokens=256 * hit if self.counts else None)


def results(runs, *, hosted=False, each=lambda seed: {}, **provider):
    async def no_wait(seconds):
        pass

    async def one(seed):
        # Short prompts keep the simulation quick.
        endpoint = Endpoint(
            "m", context=120, template_tokens=10, tokens_per_word=1, is_hosted=hosted
        )
        chance = random.Random(-seed)
        result = ProbeResult("", "")
        session = Session(
            Provider(seed, **provider | each(seed)), endpoint, Budget(10**4, 10**9), chance, no_wait
        )
        await SharedCacheProbe(session, result).run()
        return result

    async def every():
        return [await one(seed) for seed in range(1, runs + 1)]

    return asyncio.run(every())


def test_no_false_alarm(long):
    clean = results(10_000 if long else 500)
    peaks = [max(test.log10_wealth) for result in clean for test in result.tests]
    print(f"{len(clean)} runs, {len(peaks)} tests, highest odds 10^{max(peaks):.1f}")
    assert "leak" not in {result.verdict for result in clean}
    assert len(peaks) > 1.8 * len(clean)
    # At 1e-8 even a broken test would seldom show, so Ville's bound is checked where it can fail.
    for level in (0.5, 1, 2):
        assert sum(peak >= level for peak in peaks) <= len(peaks) * 10**-level


@pytest.mark.parametrize(
    ("provider", "least"),
    [({"leak": 1}, 99), ({"leak": 0.7}, 50), ({"leak": 0.25, "counts": True}, 95)],
)
def test_a_leak_is_found_through_the_same_noise(provider, least):
    found = sum(result.verdict == "leak" for result in results(100, **provider))
    print(provider, found)
    assert found >= least


@pytest.mark.parametrize("counts", briefly(True, False))
def test_the_smallest_leak_that_a_report_names_is_found_and_a_fiftieth_of_it_is_not(counts, long):
    runs = 200 if long else 8
    reaches = [result.cache for result in results(runs, hosted=True, counts=counts)]

    def share_found(scale):
        def planted(seed):
            reach = reaches[seed - 1]
            if counts:
                return {"leak": scale * reach.least_hit_rate, "saving": 0}
            return {"leak": 1, "saving": scale * ((reach and reach.least_saving) or 0)}

        claimed = [reach and (counts or reach.least_saving) for reach in reaches]
        found = results(runs, counts=counts, each=planted)
        return fmean(
            one.verdict == "leak"
            for one, is_claimed in zip(found, claimed, strict=True)
            if is_claimed
        )

    shares = [share_found(1), share_found(0.02)]
    print(counts, shares)
    assert shares[0] >= 0.9
    assert shares[1] <= 0.25


def test_a_few_reported_hits_are_not_a_clean_result():
    class Once(Provider):
        async def send(self, call):
            reply = await super().send(call)
            if call.account == "B" and reply.cached_tokens:
                self.leak = 0
            return reply

    endpoint = Endpoint("m", context=120, template_tokens=10, tokens_per_word=1)
    session = Session(Once(1, 1, True), endpoint, Budget(10**4, 10**9), random.Random(0))
    asyncio.run(SharedCacheProbe(session, result := ProbeResult("", "")).run())
    assert (result.verdict, "reported 1 of B's" in result.summary) == ("inconclusive", True)


def test_a_second_request_that_is_always_faster_is_no_cache():
    class Alternating(Provider):
        async def send(self, call):
            self.sent += 1
            return Reply(200, 1 + self.sent % 2, choices=1)

    endpoint = Endpoint("m", context=120, template_tokens=10, tokens_per_word=1, is_hosted=True)
    session = Session(Alternating(0), endpoint, Budget(10**4, 10**9), random.Random(0))
    asyncio.run(SharedCacheProbe(session, result := ProbeResult("", "")).run())
    assert result.verdict == "skipped"


def test_guessing_from_noise_that_drifts_wins_no_more_than_chance():
    chance = random.Random(0)
    wins = 0
    for _ in range(300):
        test = SequentialTest(1)
        guesser = Nearest()
        level = 0
        for _ in range(40):
            level += chance.gauss(0, 1)
            features = {"x": round(level)}
            drawn = chance.randrange(4)
            test.update(guess_payoff(drawn, guesser.guesses(features), 4))
            guesser.learn(features, drawn)
        wins += max(test.history) >= 1
    assert 0 < wins <= 30
