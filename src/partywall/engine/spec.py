"""A model as a declaration: a list of layers over shared operations, which a back end runs.

It holds sizes and the names of the checkpoint's modules, and no weights.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol

from partywall.engine.layers import GatedDeltaNet, Layer
from partywall.engine.parameters import Linear, RmsNorm, TensorSpec, tensors_in
from partywall.isolation.layout import PAGE_TOKENS, PageLayout

# Where every layer has a window, a sequence's own pages hold nothing, so they are made small.
_MOST_PAGES_FOR_WINDOWS = 32
# Where multimodal checkpoints keep their text model.
_WRAPPER = re.compile(r"^(model\.)?language_model\.(model\.)?")


@dataclass(frozen=True)
class LayerInputs:
    """Gemma 4's per-layer embeddings: for each token, a small input to every block.

    Each is (norm(proj(embedding) / sqrt(hidden)) + table's row * sqrt(its size)) / sqrt(2).
    """

    table: Linear
    proj: Linear
    norm: RmsNorm  # as wide as one block's input


@dataclass(frozen=True)
class ModelSpec:
    """All that a back end needs to know of a model, beside its weights."""

    layer_prefix: ClassVar = "model.layers."

    embedding: Linear  # a token's vector is one of its rows
    layers: tuple[Layer, ...]
    norm: RmsNorm
    lm_head: Linear  # the embedding itself, if the two are tied
    context: int  # the most tokens that the model takes
    embedding_multiplier: float = 1
    logits_multiplier: float = 1
    logits_cap: float | None = None  # cap * tanh(logit / cap)
    layer_inputs: LayerInputs | None = None
    # Of its checkpoint, and of no concern to a back end.
    unused: tuple[str, ...] = ()  # how the names begin of layers' tensors that are passed over
    is_reread: bool = False  # arithmetic 1 read another model from the same files
    is_from_gguf: bool = False

    @property
    def vocabulary(self) -> int:
        return self.lm_head.outputs

    @property
    def operations(self) -> set[str]:
        used = {"rms_norm", "sampling"}.union(*(layer.operations for layer in self.layers))
        if self.embedding_multiplier != 1 or self.logits_multiplier != 1:
            used.add("multipliers")
        if self.is_reread:
            used.add("second_reading")
        if self.is_from_gguf:
            used.add("gguf")
        return used | ({"soft_cap"} if self.logits_cap else set())

    @cached_property
    def layout(self) -> PageLayout:
        """Blocks fill side pages in the order of their layers, as the back end expects."""
        blocks = [block for layer in self.layers for block in layer.side_blocks]
        recurrent = any(isinstance(layer, GatedDeltaNet) for layer in self.layers)
        size = max([PAGE_TOKENS * sum(layer.f16_per_token for layer in self.layers), *blocks])
        if blocks and not recurrent:
            size = max(size, -(-len(blocks) // _MOST_PAGES_FOR_WINDOWS) * max(blocks))
        side_pages = 0
        left = 0
        for block in blocks:
            if block > left:
                side_pages += 1
                left = size
            left -= block
        lookback = max(layer.lookback for layer in self.layers)
        return PageLayout(size, side_pages, lookback, recurrent)

    def tensors(self) -> list[TensorSpec]:
        parts = (self.embedding, self.norm, self.lm_head, self.layers, self.layer_inputs)
        return list(dict.fromkeys(tensors_in(parts)))

    def declared_name(self, stored: str) -> str:
        name = _WRAPPER.sub("model.", stored).replace("model.lm_head.", "lm_head.")
        return "" if name.startswith(self.unused) else name


class WeightedSpec(Protocol):
    """What loading needs of a declaration, whether a decoder's or an encoder's."""

    layer_prefix: ClassVar[str]  # of every layer's tensors

    def tensors(self) -> list[TensorSpec]: ...

    def declared_name(self, stored: str) -> str:
        """The name by which `tensors` would know one of the checkpoint's."""
