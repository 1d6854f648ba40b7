"""How far apart two scorings of one reply are. It does no I/O.

An upstream engine's rounding moves with the batch, so honest logprobs differ a little. At each
position the five likeliest tokens are compared, after taking out any shift that they have in
common: a mask or a bias changes the normaliser, and a fault changes the tokens' odds.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

from partywall.runtimes.events import Trace

TOP = 5
# One wild logprob, as from two tokens with one spelling, should not decide a whole reply.
_MOST_ERROR = 2.0
# A fault that strikes late in a long reply would vanish in the mean of all of it.
_WINDOW = 24
# float32 has next to no noise, and no fault that matters is smaller than this.
LEAST_NOISE = 0.004


class Score(NamedTuple):
    token: int
    spelling: str
    logprob: float


class Position(NamedTuple):
    """The scores after some prefix: of its likeliest tokens, and of any that were asked for."""

    top: Sequence[Score]
    others: Sequence[Score] = ()


def distances(trace: Trace, scored: Sequence[Position], *, shaped: bool) -> list[float]:
    """For each position that can be compared.

    `shaped` logprobs were taken after the sampler's bias, penalties, mask and perhaps temperature.
    """
    sampling = trace.sampling
    bias = sampling.logit_bias if shaped else {}
    scales = {1.0, sampling.temperature or 1.0} if shaped else {1.0}
    repeats = shaped and sampling.repetition_penalty != 1
    counts = repeats or (shaped and (sampling.presence_penalty or sampling.frequency_penalty))
    penalised = set(trace.prompt) if repeats else set()
    found = []
    for token, generated, position in zip(trace.reply, trace.logprobs, scored, strict=False):
        every = [*position.top, *position.others]
        unknown = {one.spelling for one in every if one.token in penalised}
        again = {one.spelling: one.logprob + bias.get(one.token, 0) for one in every}
        floor = min(one.logprob for one in position.top)
        masked = shaped and trace.constrained
        tries = [
            _distance({k: v * scale for k, v in generated.items()}, again, floor, unknown, masked)
            for scale in scales
        ]
        if compared := [one for one in tries if one is not None]:
            found.append(min(compared))
        if counts:
            penalised.add(token)
    return found


def _distance(
    first: Mapping[str, float],
    second: Mapping[str, float],
    floor: float,
    unknown: set[str],
    masked: bool,
) -> float | None:
    """No token that `second` leaves out is above `floor`. `first` may leave out masked ones."""

    def usable(scores: Mapping[str, float]) -> Iterator[str]:
        # Parts of characters are all spelt alike.
        return (one for one in scores if one and "\ufffd" not in one and one not in unknown)

    gaps = [first[one] - second[one] for one in usable(first) if one in second]
    if not first or len(gaps) < 1 + masked:
        return None
    shift = median(gaps)
    least = sorted(first.values())[-TOP:][0]
    errors = [abs(gap - shift) for gap in gaps]
    errors += [first[one] - shift - floor for one in usable(first) if one not in second]
    if not masked:
        errors += [second[one] + shift - least for one in usable(second) if one not in first]
    return min(_MOST_ERROR, sum(min(_MOST_ERROR, error) for error in errors if error > 0) / TOP)


def as_generated(trace: Trace, scored: Sequence[Position]) -> Trace:
    """A scoring in a reply's place, so that it can be compared with another."""
    tops = [sorted(position.top, key=lambda one: -one.logprob)[:TOP] for position in scored]
    return trace._replace(logprobs=[{one.spelling: one.logprob for one in top} for top in tops])


def excess(found: Sequence[float], noise: float) -> float:
    """The worst window's mean, as a multiple of what honest rounding may reach."""
    if not found:
        return 0.0
    width = min(_WINDOW, len(found))
    worst = max(fmean(found[i : i + width]) for i in range(len(found) - width + 1))
    return worst / (noise * (2 + 5 / math.sqrt(width)))
