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
_LEAST_NOISE = 0.004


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

    `shaped` logprobs were taken after the sampler's bias, penalties and perhaps temperature.
    """
    sampling = trace.sampling
    bias = sampling.logit_bias if shaped else {}
    scales = {1.0, sampling.temperature or 1.0} if shaped else {1.0}
    repeats = shaped and sampling.repetition_penalty != 1
    counts = repeats or (shaped and (sampling.presence_penalty or sampling.frequency_penalty))
    penalised = set(trace.prompt) if repeats else set()
    found = []
    columns = (trace.reply, trace.spellings, trace.logprobs, scored)
    for token, spelling, generated, position in zip(*columns, strict=False):
        every = [*position.top, *position.others]
        if len(trace.logprobs) < len(trace.reply) and not _is_spelt(token, spelling, every):
            break  # this token's logprobs may have been left out, and then the rest are misplaced
        unknown = {one.spelling for one in every if one.token in penalised}
        again = {one.spelling: one.logprob + bias.get(one.token, 0) for one in every}
        floor = min(one.logprob for one in position.top)
        tries = [
            _distance(
                {k: v * scale for k, v in generated.items()},
                again,
                floor,
                unknown,
                trace.constrained,
            )
            for scale in scales
        ]
        if compared := [one for one in tries if one is not None]:
            found.append(min(compared))
        if counts:
            penalised.add(token)
    return found


def _is_spelt(token: int, spelling: str, scores: Sequence[Score]) -> bool:
    return "\ufffd" not in spelling and any(one[:2] == (token, spelling) for one in scores)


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
    # The token that was sampled can take the last place, however unlikely it was. There may be
    # fewer than five, since those that are spelt alike have one place between them.
    ranked = sorted(first.values())
    least = ranked[max(len(ranked) + 1 - TOP, 1 if len(ranked) > 1 else 0)]
    errors = [abs(gap - shift) for gap in gaps]
    # A reply may spell part of a character in some other way.
    missing = [one for one in usable(first) if one not in second and one.isascii()]
    errors += [first[one] - shift - floor for one in missing]
    if not masked:
        extra = [one for one in usable(second) if one not in first and one.isascii()]
        errors += [second[one] + shift - least for one in extra]
    return min(_MOST_ERROR, sum(min(_MOST_ERROR, error) for error in errors if error > 0) / TOP)


def as_generated(trace: Trace, scored: Sequence[Position]) -> Trace:
    """A scoring in a reply's place, so that it can be compared with another."""
    tops = [sorted(position.top, key=lambda one: -one.logprob)[:TOP] for position in scored]
    logprobs = [{one.spelling: one.logprob for one in top} for top in tops]
    reply = trace.reply[: len(scored)]
    return trace._replace(
        reply=reply, logprobs=logprobs, spellings=[""] * len(reply), constrained=False
    )


def noise_of(found: Sequence[float], scored: Sequence[Position]) -> float:
    """The usual distance at one position, from some honest replies.

    Two runs can agree to the bit until one rounding differs, and then differ everywhere. So
    positions that agree say nothing. If all do, the logits' own precision still sets a floor.
    """
    differing = [distance for distance in found if distance > _LEAST_NOISE / 4]
    return max(_LEAST_NOISE, fmean(differing or [0]), median(map(_precision, scored)) / 3)


def _precision(position: Position) -> float:
    """The coarsest power of two that all its logits are multiples of: about 1/8 in bfloat16."""
    gaps = [one.logprob - position.top[0].logprob for one in position.top]
    steps = (2.0**-bits for bits in range(2, 8))
    return next((s for s in steps if all(abs(math.remainder(g, s)) < 1e-4 for g in gaps)), 0)


def excess(found: Sequence[float], noise: float) -> float:
    """The worst window's mean, as a multiple of what honest rounding may reach."""
    if not found:
        return 0.0
    width = min(_WINDOW, len(found))
    worst = max(fmean(found[i : i + width]) for i in range(len(found) - width + 1))
    return worst / (noise * (2 + 5 / math.sqrt(width)))
