"""How each matrix is kept in memory, under each weights mode. native/kernels/packing.hpp has the
layouts, and docs/arithmetic.md their arithmetic.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from partywall.engine import _native
from partywall.engine.layers import Attention
from partywall.engine.spec import ModelSpec, WeightedSpec
from partywall.weights_modes import WeightsMode


@dataclass(frozen=True)
class Packing:
    """One matrix's integers, and what scales them."""

    scheme: Literal["fixed", "rotated", "reduced", "grouped"]
    bits: Literal[4, 8, 16]
    # Of a quantised file: how many weights share a scale, and whether they have an offset too.
    group: int = 32
    offsets: bool = False


Packings = tuple[tuple[str, Packing], ...]  # each with its tensor's name

_WIDEST_INTEGER_HEAD = 256
_OF_MODE = {
    "bf16": Packing("fixed", 16),
    "q8": Packing("fixed", 8),
    "w8a8": Packing("rotated", 8),
    "w8a8-reduced": Packing("reduced", 8),
    "q4": Packing("rotated", 4),
}
# Codes of 5 and 6 bits take a byte each.
_OF_GGUF_TYPE = {
    "Q4_0": Packing("grouped", 4),
    "Q4_1": Packing("grouped", 4, offsets=True),
    "Q4_K": Packing("grouped", 4, offsets=True),
    "Q5_0": Packing("grouped", 8),
    "Q5_1": Packing("grouped", 8, offsets=True),
    "Q5_K": Packing("grouped", 8, offsets=True),
    "Q6_K": Packing("grouped", 8, group=16),
    "Q8_0": Packing("grouped", 8),
}


def for_mode(spec: ModelSpec, weights: WeightsMode) -> ModelSpec:
    """The modes that have 8-bit products attend in integers too, where a head allows it."""
    if _OF_MODE[weights].scheme == "fixed":
        return spec
    layers = (
        replace(layer, in_integers=layer.head_size <= _WIDEST_INTEGER_HEAD)
        if isinstance(layer, Attention)
        else layer
        for layer in spec.layers
    )
    return replace(spec, layers=tuple(layers))


def choose_packings(
    spec: WeightedSpec, weights: WeightsMode, gguf_types: Mapping[str, str] | None = None
) -> Packings:
    """In the default mode, a file that is already quantised keeps its own codes."""
    special = {}
    if weights == "bf16":
        special = {name: _OF_GGUF_TYPE[kind] for name, kind in (gguf_types or {}).items()}
    if weights == "q4" and isinstance(spec, ModelSpec):
        # No later layer can make up for their errors.
        ends = (spec.embedding, spec.lm_head)
        special = {f"{end.name}.weight": _OF_MODE["w8a8"] for end in ends}
    return tuple(
        (t.name, special.get(t.name, _OF_MODE["bf16" if t.keeps_16_bits else weights]))
        for t in spec.tensors()
        if t.is_matrix
    )


def is_slow_to_pack(packings: Packings) -> bool:
    return any(packing.scheme != "fixed" for _, packing in packings)


def weight_bytes(
    spec: WeightedSpec, weights: WeightsMode, gguf_types: Mapping[str, str] | None = None
) -> int:
    packings = dict(choose_packings(spec, weights, gguf_types))
    row_bytes = cache(_native.packed_row_bytes)
    return sum(
        tensor.shape[0] * row_bytes(packings[tensor.name], tensor.shape[1])
        if tensor.is_matrix
        else 4 * math.prod(tensor.shape)
        for tensor in spec.tensors()
    )
