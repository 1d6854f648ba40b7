"""The weighted parts of a model's declaration: their sizes, and where a checkpoint keeps them."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import NamedTuple


class Stored(NamedTuple):
    """Where a tensor is, if not whole and under its own name: some rows of another."""

    name: str
    shape: tuple[int, ...]
    first_row: int = 0  # with every dimension but the last flattened
    transposed: bool = False  # those rows are its columns


class TensorSpec(NamedTuple):
    """A tensor that a back end is given, and that the checkpoint must hold."""

    name: str
    shape: tuple[int, ...]
    stored: Stored | None = None
    # Each value becomes value * times + plus, in float32.
    times: float = 1
    plus: float = 0
    is_matrix: bool = False  # so it is packed
    keeps_16_bits: bool = False

    @property
    def source(self) -> Stored:
        return self.stored or Stored(self.name, self.shape)


@dataclass(frozen=True)
class Linear:
    """A product with a weight matrix, and perhaps a bias."""

    name: str
    inputs: int
    outputs: int
    bias: bool = False
    stored: Stored | None = None  # of the matrix
    keeps_16_bits: bool = False  # in every weights mode: it is small, and its errors cost much

    def tensors(self) -> Iterator[TensorSpec]:
        shape = (self.outputs, self.inputs)
        yield TensorSpec(
            f"{self.name}.weight",
            shape,
            self.stored,
            is_matrix=True,
            keeps_16_bits=self.keeps_16_bits,
        )
        if self.bias:
            yield TensorSpec(f"{self.name}.bias", (self.outputs,))


@dataclass(frozen=True)
class RmsNorm:
    """Scales a vector to a root mean square of 1, and then by a weight for each element."""

    name: str  # empty if it has no weights
    size: int
    epsilon: float
    stored: Stored | None = None
    # Of each weight. Gemma 3 and Qwen3.5 store theirs less one.
    times: float = 1
    plus: float = 0

    def tensors(self) -> Iterator[TensorSpec]:
        if self.name:
            name = f"{self.name}.weight"
            yield TensorSpec(name, (self.size,), self.stored, self.times, self.plus)


@dataclass(frozen=True)
class Floats:
    """A small tensor that stays in float32."""

    name: str  # the tensor's own, and not its module's
    shape: tuple[int, ...]

    def tensors(self) -> Iterator[TensorSpec]:
        yield TensorSpec(self.name, self.shape)


def tensors_in(declared: object) -> Iterator[TensorSpec]:
    """Those of every weighted part, however deep. A part that is used twice comes twice."""
    if isinstance(declared, Linear | RmsNorm | Floats):
        yield from declared.tensors()
    elif is_dataclass(declared):
        for field in fields(declared):
            yield from tensors_in(getattr(declared, field.name))
    elif isinstance(declared, tuple):
        for part in declared:
            yield from tensors_in(part)
