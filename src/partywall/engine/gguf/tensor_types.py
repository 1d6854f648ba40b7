"""GGUF's types of tensor. Every quantised one unpacks to the same form: Blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]  # a row for each block
Scales = NDArray[np.float32]
GROUP = 16  # columns that share a scale and an offset


class Blocks(NamedTuple):
    """Quantised rows. A weight is its code * its group's scale + its group's offset."""

    codes: NDArray[np.int8]  # [rows, columns], centred on zero
    scales: Scales  # [rows, columns // GROUP]
    offsets: Scales

    def dequantised(self) -> NDArray[np.float32]:
        values = self.codes.astype(np.float32)
        groups = values.reshape(*self.scales.shape, GROUP)
        groups *= self.scales[..., None]
        groups += self.offsets[..., None]
        return values


class TensorType(NamedTuple):
    """How a row is stored: in blocks of so many values and bytes."""

    values: int
    size: int
    # To codes, scales and offsets, each with a row for each block.
    unpack: Callable[[Bytes], tuple[NDArray[Any], Scales, Scales]] | None = None

    def bytes_for(self, values: int) -> int:
        return values // self.values * self.size

    def blocks(self, rows: Bytes) -> Blocks:
        """Raises ValueError if a scale is not a number."""
        assert self.unpack is not None
        codes, scales, offsets = self.unpack(rows.reshape(-1, self.size))
        repeats = self.values // GROUP // scales.shape[1]
        return Blocks(
            np.ascontiguousarray(codes).view(np.int8).reshape(len(rows), -1),
            np.repeat(scales, repeats, axis=1).reshape(len(rows), -1),
            np.repeat(offsets, repeats, axis=1).reshape(len(rows), -1),
        )


def _half(blocks: Bytes, at: int) -> Scales:
    values = blocks[:, at : at + 2].view("<f2").astype(np.float32)
    if not np.isfinite(values).all():
        raise ValueError("it has a scale that is not finite")
    return values


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each `run` of bytes holds that many values in its lowest `bits`, and the next above them."""
    runs = np.ascontiguousarray(packed).reshape(len(packed), -1, run)
    mask = np.uint8(2**bits - 1)
    fields = [(runs >> np.uint8(shift)) & mask for shift in range(0, 8, bits)]
    return np.stack(fields, axis=2).reshape(len(packed), -1)


def _five_bits(blocks: Bytes, at: int) -> Bytes:
    high = np.unpackbits(blocks[:, at : at + 4], axis=1, bitorder="little")
    return _fields(blocks[:, at + 4 :], 4, 16) | high * np.uint8(16)


def _symmetric(codes: Bytes, middle: int, scales: Scales) -> tuple[Bytes, Scales, Scales]:
    return codes - np.uint8(middle), scales, np.zeros_like(scales)  # which wraps, as int8 does


def _above(
    codes: Bytes, middle: int, scales: Scales, least: Scales
) -> tuple[Bytes, Scales, Scales]:
    return codes - np.uint8(middle), scales, scales * np.float32(middle) + least


def _q8_0(blocks: Bytes) -> tuple[Bytes, Scales, Scales]:
    return _symmetric(blocks[:, 2:], 0, _half(blocks, 0))


def _q4_0(blocks: Bytes) -> tuple[Bytes, Scales, Scales]:
    return _symmetric(_fields(blocks[:, 2:], 4, 16), 8, _half(blocks, 0))


def _q4_1(blocks: Bytes) -> tuple[Bytes, Scales, Scales]:
    return _above(_fields(blocks[:, 4:], 4, 16), 8, _half(blocks, 0), _half(blocks, 2))


def _q5_0(blocks: Bytes) -> tuple[Bytes, Scales, Scales]:
    return _symmetric(_five_bits(blocks, 2), 16, _half(blocks, 0))


def _q5_1(blocks: Bytes) -> tuple[Bytes, Scales, Scales]:
    return _above(_five_bits(blocks, 4), 16, _half(blocks, 0), _half(blocks, 2))


def _scales_and_least(blocks: Bytes) -> tuple[Scales, Scales]:
    """Eight of each, in six bits. The last four have their top bits above the first four."""

    def six_bits(first: Bytes, low_bits_of_last: NDArray[Any]) -> Scales:
        last = low_bits_of_last | (first >> 6 << 4)
        return np.concatenate([first & 63, last], axis=1).astype(np.float32)

    shared = blocks[:, 12:16]
    scales = _half(blocks, 0) * six_bits(blocks[:, 4:8], shared & 15)
    return scales, -_half(blocks, 2) * six_bits(blocks[:, 8:12], shared >> 4)


def _q4_k(blocks: Bytes) -> tuple[Bytes, Scales, Scales]:
    return _above(_fields(blocks[:, 16:], 4, 32), 8, *_scales_and_least(blocks))


def _q5_k(blocks: Bytes) -> tuple[Bytes, Scales, Scales]:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) * np.uint8(16)
    return _above(codes, 16, *_scales_and_least(blocks))


def _q6_k(blocks: Bytes) -> tuple[Bytes, Scales, Scales]:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * np.uint8(16)
    scales = _half(blocks, 208) * blocks[:, 192:208].view(np.int8).astype(np.float32)
    return _symmetric(codes, 32, scales)


TENSOR_TYPES = {
    "F32": TensorType(1, 4),
    "F16": TensorType(1, 2),
    "BF16": TensorType(1, 2),
    "Q8_0": TensorType(32, 34, _q8_0),
    "Q4_0": TensorType(32, 18, _q4_0),
    "Q4_1": TensorType(32, 20, _q4_1),
    "Q5_0": TensorType(32, 22, _q5_0),
    "Q5_1": TensorType(32, 24, _q5_1),
    "Q4_K": TensorType(256, 144, _q4_k),
    "Q5_K": TensorType(256, 176, _q5_k),
    "Q6_K": TensorType(256, 210, _q6_k),
}
QUANTISED = frozenset(name for name, kind in TENSOR_TYPES.items() if kind.unpack)

# By their numbers in a file. Most are here only to be refused by name. A dash is a retired one.
_NUMBERED = """
    F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS
    IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4
    NVFP4 Q1_0
"""
TYPE_NAMES = {number: name for number, name in enumerate(_NUMBERED.split()) if name != "-"}
