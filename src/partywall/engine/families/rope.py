"""RoPE's frequencies, from a config's settings. They must be the same bits on every machine."""

from decimal import Context, Decimal, localcontext
from functools import cache
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt

_TWO_PI = Decimal("6.283185307179586476925286766559005768394")


class RopeSettings(BaseModel, frozen=True):
    """A config's `rope_parameters`, under transformers' names."""

    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192


def find_rope_settings(config: dict[str, Any]) -> object:
    """transformers has kept these in several places over the years."""
    nested = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(nested, dict):
        return nested
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    return {"rope_type": nested.get("type", "default"), **outer, **nested}


@cache
def rope_frequencies(rope: RopeSettings, head_size: int) -> tuple[float, ...]:
    """In revolutions for each position. Decimal, unlike libm, is the same anywhere."""
    with localcontext(Context(prec=40)):
        plain = (
            Decimal(rope.rope_theta) ** (Decimal(-pair) / head_size) / _TWO_PI
            for pair in range(0, head_size, 2)
        )
        return tuple(_scaled(rope, float(frequency)) for frequency in plain)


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
