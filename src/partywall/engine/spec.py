"""A model as a declaration: a list of layers over shared operations, which a back end runs.

It holds sizes and the names of the checkpoint's modules, and no weights. A layer normalises the
residual stream, computes, and adds its result back. native/spec.hpp mirrors these classes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from partywall.isolation.memory import PAGE_TOKENS


class TensorSpec(NamedTuple):
    """A tensor that the checkpoint must hold."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Linear:
    """A product with a weight matrix, and perhaps a bias."""

    name: str
    inputs: int
    outputs: int
    bias: bool = False

    def tensors(self) -> Iterator[TensorSpec]:
        yield TensorSpec(f"{self.name}.weight", (self.outputs, self.inputs))
        if self.bias:
            yield TensorSpec(f"{self.name}.bias", (self.outputs,))


@dataclass(frozen=True)
class RmsNorm:
    """Scales a vector to a root mean square of 1, and then by a weight for each element."""

    name: str
    size: int
    epsilon: float

    def tensors(self) -> Iterator[TensorSpec]:
        yield TensorSpec(f"{self.name}.weight", (self.size,))


@dataclass(frozen=True)
class Attention:
    """A layer of causal grouped-query attention. Its state is each token's keys and values."""

    operations: ClassVar = ("rms_norm", "rope", "attention")

    norm: RmsNorm
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    o_proj: Linear
    head_size: int
    rope_frequencies: tuple[float, ...]  # for each rotated pair, in revolutions for each position
    # Applied to each head, before RoPE.
    q_norm: RmsNorm | None = None
    k_norm: RmsNorm | None = None

    @property
    def f16_per_token(self) -> int:
        # In a page, a head is padded to whole vectors, which are as wide as a page is long.
        padded_head = -(-self.head_size // PAGE_TOKENS) * PAGE_TOKENS
        return 2 * self.k_proj.outputs // self.head_size * padded_head


@dataclass(frozen=True)
class GatedMlp:
    """A feed-forward layer, down(silu(gate(x)) * up(x)). It keeps no state."""

    operations: ClassVar = ("rms_norm", "silu_and_mul")
    f16_per_token: ClassVar = 0

    norm: RmsNorm
    gate_proj: Linear
    up_proj: Linear
    down_proj: Linear


Layer = Attention | GatedMlp


@dataclass(frozen=True)
class ModelSpec:
    """All that a back end needs to know of a model, beside its weights."""

    layer_prefix: ClassVar = "model.layers."

    embedding: Linear  # a token's vector is one of its rows
    layers: tuple[Layer, ...]
    norm: RmsNorm
    lm_head: Linear  # the embedding itself, if the two are tied
    context: int  # the most tokens that the model takes

    @property
    def vocabulary(self) -> int:
        return self.lm_head.outputs

    @property
    def f16_per_page(self) -> int:
        return PAGE_TOKENS * sum(layer.f16_per_token for layer in self.layers)

    def tensors(self) -> list[TensorSpec]:
        parts = [self.embedding, self.norm, self.lm_head]
        parts += [part for layer in self.layers for part in vars(layer).values()]
        weighted = (part for part in parts if isinstance(part, Linear | RmsNorm))
        return list(dict.fromkeys(tensor for part in weighted for tensor in part.tensors()))

    def declared_name(self, stored: str) -> str:
        return stored


class WeightedSpec(Protocol):
    """What loading needs of a declaration, whether a decoder's or an encoder's."""

    layer_prefix: ClassVar[str]  # of every layer's tensors

    def tensors(self) -> list[TensorSpec]: ...

    def declared_name(self, stored: str) -> str:
        """The name by which `tensors` would know one of the checkpoint's."""
