import numpy as np
import pytest

from partywall.engine import _native
from partywall.engine.host import choose_kernels
from partywall.engine.sampler import Sampler
from partywall.engine.sampling_params import SamplingParams

SHARES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])
LOGITS = (np.log(SHARES) + 3).astype(np.float32)


def sampler(seed=0, choice=0, kernels=None, **options):
    return Sampler(choose_kernels(kernels), SamplingParams(**options), seed, choice)


def picks(sampler, count, logits=LOGITS):
    return [sampler.pick(logits, position) for position in range(count)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 10**12}, SHARES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.25, 0.2]),
        ({"logit_bias": {1: -100, 2: np.log(4)}}, [0.1, 0, 0.2, 0.25, 0.2]),
    ],
)
def test_tokens_follow_the_distribution(options, weights):
    seen = np.bincount(picks(sampler(**options), 10_000), minlength=5) / 10_000
    assert seen == pytest.approx(np.array(weights) / np.sum(weights), abs=0.02)
    assert list(seen > 0) == [weight > 0 for weight in weights]


def test_ties_go_to_the_lowest_id():
    flat = np.zeros(100, np.float32)
    assert set(picks(sampler(temperature=0), 9, flat)) == {0}
    assert set(picks(sampler(top_k=3), 99, flat)) == {0, 1, 2}


def test_penalties_count_what_was_picked():
    assert picks(sampler(temperature=0, presence_penalty=2), 6) == [1, 3, 4, 0, 1, 1]
    assert picks(sampler(temperature=0, frequency_penalty=0.4), 4) == [1, 1, 3, 4]


def test_each_seed_and_choice_has_its_own_stream():
    streams = [picks(sampler(*key), 40) for key in [(0, 0), (0, 0), (0, 1), (1, 0), (-1, 0)]]
    assert streams[0] == streams[1]
    assert len(set(map(tuple, streams))) == 4


def test_logprobs_are_the_models_own():
    score = sampler(temperature=0.2, top_k=1, logit_bias={0: 50}, top_logprobs=2).score(LOGITS, 0)
    assert score.logprob == pytest.approx(np.log(0.1), abs=1e-6)
    assert dict(score.top) == pytest.approx({1: np.log(0.4), 3: np.log(0.25)}, abs=1e-6)


def test_every_kernel_set_picks_the_same():
    logits = np.random.default_rng(0).normal(0, 3, 49_153).astype(np.float32)
    samplers = [sampler(kernels=k.name, top_p=0.9) for k in _native.supported_kernels()]
    assert len({(*picks(s, 50, logits), s.score(logits, 0).logprob) for s in samplers}) == 1
