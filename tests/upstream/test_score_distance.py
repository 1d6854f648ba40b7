"""The statistic of re-scoring, on logits whose every change is known."""

import numpy as np
import pytest

from partywall.engine.sampling_params import SamplingParams
from partywall.runtimes.events import Trace
from partywall.runtimes.upstream.score_distance import (
    Position,
    Score,
    distances,
    excess,
    noise_of,
)

NOISE = 0.04
LOGITS = np.random.default_rng(0).normal(0, 3, (3, 100, 200))


def logprobs(logits):
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def best(row, count):
    return [int(token) for token in np.argsort(-row)[:count] if row[token] > -80]


def trace_of(logits, constrained=False, **sampling):
    rows = logprobs(logits)
    reply = [best(row, 1)[0] for row in rows]
    tops = [{f"t{token}": row[token] for token in best(row, 5)} for row in rows]
    spellings = [f"t{token}" for token in reply]
    return Trace([7], reply, tops, spellings, 0, SamplingParams(**sampling), constrained)


def scored(logits, trace, top=8):
    def scores(row, tokens):
        return [Score(token, f"t{token}", row[token]) for token in tokens]

    return [
        Position(scores(row, best(row, top)), scores(row, [token, *trace.sampling.logit_bias]))
        for row, token in zip(logprobs(logits), trace.reply, strict=True)
    ]


def penalised(logits):
    shaped = logits.copy()
    for at in range(len(shaped)):
        shaped[at + 1 :, shaped[at].argmax()] -= 2
    return shaped


BIAS = dict.fromkeys(range(20), 50.0)
SHAPINGS = {
    "none": (lambda logits: logits, {}),
    "cold": (lambda logits: logits / 0.01, {"temperature": 0.01}),
    "hot": (lambda logits: logits / 1.8, {"temperature": 1.8}),
    "hot, and not applied": (lambda logits: logits, {"temperature": 1.8}),
    "biased": (lambda logits: logits + 50 * (np.arange(200) < 20), {"logit_bias": BIAS}),
    "penalised": (penalised, {"frequency_penalty": 2}),
    "masked": (lambda logits: logits - 999 * (np.arange(200) % 3 > 0), {"constrained": True}),
}


@pytest.mark.parametrize("shaping", SHAPINGS)
def test_no_sampling_setting_raises_an_alarm_or_hides_a_fault(shaping):
    shape, settings = SHAPINGS[shaping]
    sound, faulty, rounding = LOGITS[:, :24]

    def judged(generated):
        trace = trace_of(shape(generated), **settings)
        positions = scored(sound, trace, top=64 if trace.constrained else 8)
        return excess(distances(trace, positions, shaped=True), NOISE)

    assert judged(sound + rounding / 50) < 1 < 3 < judged(faulty)


def test_a_fault_late_in_a_long_reply_is_not_averaged_away():
    trace = trace_of(np.concatenate([LOGITS[0, :97], LOGITS[1, 97:]]))
    found = distances(trace, scored(LOGITS[0], trace), shaped=False)
    assert np.mean(found) < 2 * NOISE
    assert excess(found, NOISE) > 1


def test_an_unlikely_token_may_take_the_fifth_place():
    trace = trace_of(LOGITS[0])
    for at, row in enumerate(logprobs(LOGITS[0])):
        trace.reply[at] = token = best(row, 50)[-1]
        trace.logprobs[at].popitem()
        trace.logprobs[at][f"t{token}"] = row[token]
    assert max(distances(trace, scored(LOGITS[0], trace), shaped=False)) < 1e-9


def test_comparing_stops_where_a_stream_left_out_a_tokens_logprobs():
    trace = trace_of(LOGITS[0])
    del trace.logprobs[10], trace.spellings[10]
    assert distances(trace, scored(LOGITS[0], trace), shaped=False) == pytest.approx([0] * 10)


def test_runs_that_agree_to_the_bit_do_not_pass_for_no_noise():
    trace = trace_of(coarse := np.round(LOGITS[0] * 8) / 8)
    assert noise_of([0] * 100, scored(coarse, trace)) == pytest.approx(1 / 24)
    assert noise_of([0] * 98 + [0.05, 0.07], scored(LOGITS[0], trace)) == pytest.approx(0.06)
    assert noise_of([0] * 100, scored(LOGITS[0], trace)) == 0.004


def test_tokens_that_are_spelt_alike_beside_an_unlikely_sample_are_no_distance():
    """As vLLM gave them, after an emoji. Two of the likeliest are parts of characters."""
    generated = {"()": -11.7, "": -4.0, "I": -1.4, "Hello": -3.3}
    best = [("", -0.9), ("I", -1.4), ("Hello", -3.3), ("", -4.0), ("You", -4.2), ("It", -4.5)]
    trace = Trace([7], [9], [generated], ["()"], 0, SamplingParams(), False)
    again = Position([Score(0, *pair) for pair in best], [Score(9, "()", -11.7)])
    assert distances(trace, [again], shaped=False) == [0]
