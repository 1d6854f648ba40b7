"""An encoder's network as a declaration, which native/encoder/encoder_spec.hpp mirrors.

Names are those of the base model's modules. A checkpoint may keep them under a prefix.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from partywall.engine.parameters import Linear, TensorSpec

_MODEL_PREFIX = re.compile(r"^(bert|roberta)\.")
_TENSORFLOW_NAMES = {"gamma": "weight", "beta": "bias"}


@dataclass(frozen=True)
class LayerNorm:
    """Brings a vector to a mean of 0 and a variance of 1, then scales and shifts each element."""

    name: str
    size: int
    epsilon: float

    def tensors(self) -> Iterator[TensorSpec]:
        yield TensorSpec(f"{self.name}.weight", (self.size,))
        yield TensorSpec(f"{self.name}.bias", (self.size,))


@dataclass(frozen=True)
class EncoderBlock:
    """Attention over the whole input, then down(gelu(up(x))). Each is added, then normalised."""

    operations: ClassVar = ("attention", "bidirectional_attention", "layer_norm", "gelu")

    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    o_proj: Linear
    attention_norm: LayerNorm
    up_proj: Linear
    down_proj: Linear
    mlp_norm: LayerNorm
    head_size: int


@dataclass(frozen=True)
class Classifier:
    """A cross-encoder's head, out_proj(tanh(dense(x))), where x is the first token's vector."""

    dense: Linear
    out_proj: Linear


@dataclass(frozen=True)
class EncoderNetwork:
    """All that the native side needs to know of an encoder, beside its weights."""

    layer_prefix: ClassVar = "encoder.layer."

    # A token's vector is the sum of one row of each.
    words: Linear
    positions: Linear
    types: Linear
    norm: LayerNorm
    blocks: tuple[EncoderBlock, ...]
    classifier: Classifier | None = None
    # RoBERTa counts positions from after this id, and skips the token itself.
    padding_token: int | None = None

    @property
    def hidden_size(self) -> int:
        return self.words.inputs

    @property
    def longest_input(self) -> int:
        skipped = 0 if self.padding_token is None else self.padding_token + 1
        return self.positions.outputs - skipped

    def tensors(self) -> list[TensorSpec]:
        groups = [self, *self.blocks, *filter(None, [self.classifier])]
        parts = [part for group in groups for part in vars(group).values()]
        weighted = (part for part in parts if isinstance(part, Linear | LayerNorm))
        return [tensor for part in weighted for tensor in part.tensors()]

    def declared_name(self, stored: str) -> str:
        module, _, leaf = _MODEL_PREFIX.sub("", stored).rpartition(".")
        return f"{module}.{_TENSORFLOW_NAMES.get(leaf, leaf)}"
