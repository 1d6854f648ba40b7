"""The kinds of layer that a model is declared in. native/layers/ computes them.

A layer normalises the residual stream, computes, and adds its result back. Each says which
operations it uses, and what state it keeps.
"""

import math
from dataclasses import dataclass
from typing import Literal

from partywall.engine.parameters import Floats, Linear, RmsNorm
from partywall.isolation.layout import PAGE_TOKENS

Activation = Literal["silu", "gelu_tanh"]


def _padded(size: int) -> int:
    """In a page, a head is padded to whole vectors, which are as wide as a page is long."""
    return -(-size // PAGE_TOKENS) * PAGE_TOKENS


def _used(**operations: object) -> set[str]:
    return {name for name, used in operations.items() if used}


@dataclass(frozen=True)
class Rope:
    """Rotates the first 2 * len(frequencies) elements of a head. With none, it does nothing."""

    frequencies: tuple[float, ...] = ()  # in revolutions for each position
    multiplier: float = 1  # of what is rotated: YaRN's attention factor
    interleaved: bool = False  # a pair is two neighbours, and not one from each half


@dataclass(frozen=True, kw_only=True)
class Layer:
    """What every layer has. Its result passes through `post_norm` and `multiplier`."""

    post_norm: RmsNorm | None = None
    multiplier: float = 1

    @property
    def operations(self) -> set[str]:
        return _used(rms_norm=True, multipliers=self.multiplier != 1)

    @property
    def f16_per_token(self) -> int:
        """Of the state that lasts as long as its sequence."""
        return 0

    @property
    def side_blocks(self) -> list[int]:
        """The sizes, in f16s, of what it keeps in side pages. A block is never split."""
        return []

    @property
    def lookback(self) -> int:
        """How many earlier tokens' side pages the next token needs."""
        return 0


@dataclass(frozen=True, kw_only=True)
class Attention(Layer):
    """Causal grouped-query attention. Its state is each token's keys and values."""

    norm: RmsNorm
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear | None  # None: the values are projected by k_proj too
    o_proj: Linear
    head_size: int
    rope: Rope
    scale: float | None = None  # of the scores; None is 1 / sqrt(head_size)
    window: int | None = None  # the positions that a token sees, with its own
    # Applied to each head, before RoPE.
    q_norm: RmsNorm | None = None
    k_norm: RmsNorm | None = None
    v_norm: RmsNorm | None = None
    gated: bool = False  # after each head's query, q_proj gives a sigmoid gate for its output
    borrows_cache: bool = False  # it reads that of the earlier layer which has its k_proj
    in_integers: bool = False  # 16-bit keys and 8-bit values, each with a scale, in place of f16

    @property
    def operations(self) -> set[str]:
        return super().operations | _used(
            rope=True,
            attention=True,
            sliding_window=self.window,
            output_gate=self.gated,
            multipliers=self.scale is not None or self.rope.multiplier != 1,
        )

    @property
    def _f16_per_head(self) -> list[int]:
        heads = 0 if self.borrows_cache else self.k_proj.outputs // self.head_size
        size = _padded(self.head_size)
        return [size + size // 2 + 4 if self.in_integers else 2 * size] * heads

    @property
    def f16_per_token(self) -> int:
        return 0 if self.window else sum(self._f16_per_head)

    @property
    def side_blocks(self) -> list[int]:
        return [PAGE_TOKENS * head for head in self._f16_per_head] if self.window else []

    @property
    def lookback(self) -> int:
        return (self.window or 1) - 1


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Layer):
    """DeepSeek's multi-head latent attention. Its state is a latent and a rotated key a token.

    Keys and values are never expanded. Each head's query is taken into the latent's space, and
    what it attends to is taken out again.
    """

    norm: RmsNorm
    q_a_proj: Linear | None  # with q_a_norm, if the queries have a low rank too
    q_a_norm: RmsNorm | None
    q_proj: Linear  # for each head, what is not rotated and then what is
    kv_a_proj: Linear  # the latent, and then the key that is rotated
    kv_a_norm: RmsNorm
    into_latent: tuple[Linear, ...]  # for each head: its keys' rows of kv_b_proj, transposed
    out_of_latent: tuple[Linear, ...]  # for each head: its values' rows
    o_proj: Linear
    rope: Rope
    scale: float

    @property
    def operations(self) -> set[str]:
        return super().operations | {"rope", "latent_attention"}

    @property
    def f16_per_token(self) -> int:
        # The latent is kept twice, since keys are a page's columns and values are its rows.
        return _padded(self.kv_a_proj.outputs) + _padded(self.kv_a_norm.size)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Layer):
    """Linear attention by the gated delta rule. Its state does not grow, and is in float32.

    That state is a matrix for each value head, and the last inputs of a short convolution.
    """

    norm: RmsNorm
    qkv_proj: Linear  # key heads of queries, key heads of keys, and then value heads
    z_proj: Linear  # gates the output
    b_proj: Linear  # how much each head writes
    a_proj: Linear  # with a_log and dt_bias, how fast each head forgets
    conv: Floats  # [channel][1][tap]
    a_log: Floats
    dt_bias: Floats
    head_norm: RmsNorm  # as wide as a value head
    out_proj: Linear
    key_size: int  # of a head

    @property
    def operations(self) -> set[str]:
        return super().operations | {"delta_rule", "silu_and_mul"}

    @property
    def side_blocks(self) -> list[int]:
        channels, _, taps = self.conv.shape
        matrix = self.key_size * _padded(self.head_norm.size)
        floats = [(taps - 1) * _padded(channels), *[matrix] * math.prod(self.a_log.shape)]
        return [2 * count for count in floats]

    @property
    def lookback(self) -> int:
        return 1


@dataclass(frozen=True)
class Expert:
    """down(activation(gate(x)) * up(x))."""

    gate_proj: Linear
    up_proj: Linear
    down_proj: Linear


@dataclass(frozen=True, kw_only=True)
class GatedMlp(Layer):
    """A feed-forward layer: one expert, for every token."""

    norm: RmsNorm
    expert: Expert
    activation: Activation = "silu"

    @property
    def operations(self) -> set[str]:
        return super().operations | {f"{self.activation}_and_mul"}


@dataclass(frozen=True, kw_only=True)
class Router:
    """Chooses a token's experts, and weighs them."""

    norm: RmsNorm
    proj: Linear
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_bias: Floats | None = None  # added to the scores for choosing, and not for weighing
    renormalises: bool = True  # so that the chosen weights add up to 1, before these two
    multiplier: float = 1
    expert_scales: Floats | None = None


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts(Layer):
    """A feed-forward layer in which each token goes to a few experts."""

    norm: RmsNorm
    router: Router
    experts: tuple[Expert, ...]
    activation: Activation = "silu"
    routed_norm: RmsNorm | None = None  # of their weighted sum
    shared: GatedMlp | None = None  # its result is added to that
    shared_gate: Linear | None = None  # one sigmoid, which scales the shared expert's result

    @property
    def operations(self) -> set[str]:
        shared = self.shared.operations if self.shared else set()
        return super().operations | shared | {"experts", f"{self.activation}_and_mul"}


@dataclass(frozen=True, kw_only=True)
class LayerInput(Layer):
    """proj(activation(gate(residual)) * input), for one block's part of the `LayerInputs`."""

    index: int
    gate_proj: Linear
    proj: Linear
    activation: Activation

    @property
    def operations(self) -> set[str]:
        return super().operations | {"layer_inputs", f"{self.activation}_and_mul"}


@dataclass(frozen=True, kw_only=True)
class Rescale(Layer):
    """Multiplies the residual stream by one learned number, and adds nothing."""

    scalar: Floats

    @property
    def operations(self) -> set[str]:
        return {"multipliers"}
