"""RoPE's frequencies, from a config's settings. They must be the same bits on every machine.

So powers and logarithms are taken in Decimal, which, unlike libm, is the same anywhere.
"""

import math
from decimal import Context, Decimal, localcontext
from functools import cache
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from partywall.engine.layers import Rope

_TWO_PI = Decimal("6.283185307179586476925286766559005768394")
_DIGITS = Context(prec=40)
ORIGINAL_CONTEXT = "original_max_position_embeddings"


class RopeSettings(BaseModel, frozen=True, allow_inf_nan=False):
    """A config's `rope_parameters`, under transformers' names."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional", "divided"] = "default"
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt
    # Llama 3's.
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # Ours, for a GGUF file, which has Llama 3's as what each pair's frequency is divided by.
    divisors: tuple[PositiveFloat, ...] = ()
    # YaRN's. A zero stands for the default.
    attention_factor: PositiveFloat | None = None
    beta_fast: NonNegativeFloat = 0
    beta_slow: NonNegativeFloat = 0
    mscale: NonNegativeFloat = 0
    mscale_all_dim: NonNegativeFloat = 0
    truncate: bool = True
    # Only a family that reads the settings of each kind of layer can have these.
    full_attention: None = None
    sliding_attention: None = None

    @model_validator(mode="after")
    def _check_theta(self) -> Self:
        if self.rope_type == "yarn" and self.rope_theta <= 1:
            raise ValueError("with YaRN, rope_theta must be more than 1")
        return self


def stated_rope(config: dict[str, Any]) -> object:
    """transformers has kept it in two places. The older wins, and wholly."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def completed_rope(stated: object, config: dict[str, Any]) -> object:
    """With what transformers takes from the rest of the config. What is malformed stays so."""
    if not isinstance(stated, dict):
        return stated
    context = config["max_position_embeddings"]
    outer = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    settings = {"rope_type": stated.get("type"), **outer, **stated}
    original = config.get(ORIGINAL_CONTEXT) or stated.get(ORIGINAL_CONTEXT) or context
    settings[ORIGINAL_CONTEXT] = original
    if settings["rope_type"] == "yarn" and settings.get("factor") is None:
        are_sizes = isinstance(context, int) and isinstance(original, int) and original > 0
        settings["factor"] = context / original if are_sizes else None
    return {key: value for key, value in settings.items() if value is not None}


@cache
def declare_rope(rope: RopeSettings, head_size: int) -> Rope:
    rotated = int(head_size * rope.partial_rotary_factor)
    if rope.rope_type == "proportional":
        # It spaces and pairs as if the whole head were rotated, and leaves the slowest pairs still.
        turning = _plain(rope, head_size)[: rotated // 2]
        still = [0.0] * (head_size // 2 - len(turning))
        return Rope((*(frequency / rope.factor for frequency in turning), *still))
    if rope.rope_type == "yarn":
        return _yarn(rope, rotated)
    if rope.rope_type == "divided":
        if len(rope.divisors) != rotated // 2:
            raise ValueError("RoPE must have a divisor for each pair in a head")
        pairs = zip(_plain(rope, rotated), rope.divisors, strict=True)
        return Rope(tuple(frequency / divisor for frequency, divisor in pairs))
    return Rope(tuple(_scaled(rope, frequency) for frequency in _plain(rope, rotated)))


def yarn_magnitude(rope: RopeSettings, weight: float) -> float:
    """What DeepSeek calls mscale."""
    return 1 + 0.1 * weight * _log(rope.factor) if rope.factor > 1 else 1


def _plain(rope: RopeSettings, size: int) -> list[float]:
    """In revolutions for each position."""
    with localcontext(_DIGITS):
        theta = Decimal(rope.rope_theta)
        return [float(theta ** (Decimal(-pair) / size) / _TWO_PI) for pair in range(0, size, 2)]


def _scaled(rope: RopeSettings, frequency: float) -> float:
    if rope.rope_type == "default":
        return frequency
    cycles = frequency * rope.original_max_position_embeddings
    if rope.rope_type == "linear" or cycles <= rope.low_freq_factor:
        return frequency / rope.factor
    if cycles >= rope.high_freq_factor:
        return frequency
    kept = (cycles - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return frequency * (kept + (1 - kept) / rope.factor)


def _yarn(rope: RopeSettings, size: int) -> Rope:
    """Fast pairs are kept, slow ones are slowed by the factor, and a ramp joins the two."""

    def pair_that_turns(cycles: float) -> float:
        turns = _log(rope.original_max_position_embeddings) - _log(cycles) - _log(_TWO_PI)
        return size * turns / (2 * _log(rope.rope_theta))

    first = max(pair_that_turns(rope.beta_fast or 32), 0)
    last = min(pair_that_turns(rope.beta_slow or 1), size - 1)
    if rope.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    frequencies = []
    for pair, frequency in enumerate(_plain(rope, size)):
        slowed = min(max((pair - first) / (last - first or 0.001), 0), 1)
        frequencies.append(frequency * (1 - slowed + slowed / rope.factor))
    magnitude = yarn_magnitude(rope, 1)
    if rope.mscale and rope.mscale_all_dim:
        magnitude = yarn_magnitude(rope, rope.mscale) / yarn_magnitude(rope, rope.mscale_all_dim)
    return Rope(tuple(frequencies), rope.attention_factor or magnitude)


def _log(value: float | Decimal) -> float:
    return float(Decimal(value).ln(_DIGITS))
