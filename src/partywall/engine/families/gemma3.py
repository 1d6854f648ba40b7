"""The text part of Gemma 3, and what Gemma 4 keeps of it."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from partywall.engine.families.rope import RopeSettings, completed_rope, declare_rope
from partywall.engine.families.windowed import WindowedFamily
from partywall.engine.layers import Attention, GatedMlp, Layer
from partywall.engine.parameters import RmsNorm
from partywall.engine.spec import ModelSpec


class GemmaFamily(WindowedFamily):
    """A norm before and after each layer, GELU, and a RoPE of their own for layers that slide."""

    defaults: ClassVar = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
    }

    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: bool = False
    attn_logit_softcapping: None = None
    final_logit_softcapping: PositiveFloat | None = None
    sliding_rope: RopeSettings

    def declare(self) -> ModelSpec:
        return replace(
            super().declare(),
            embedding_multiplier=math.sqrt(self.hidden_size),
            logits_cap=self.final_logit_softcapping,
        )

    def normed_attention(self, index: int) -> Attention:
        bias = self.attention_bias
        rope = self.sliding_rope if self.slides(index) else self.rope
        return replace(
            self.attention(index, qkv_bias=bias, o_bias=bias, qk_norm=True),
            rope=declare_rope(rope, self.head_size),
            post_norm=self.block_norm(index, "post_attention_layernorm"),
        )

    def normed_mlp(self, index: int, width: int | None = None) -> GatedMlp:
        return replace(
            self.mlp(index, width=width),
            norm=self.block_norm(index, "pre_feedforward_layernorm"),
            post_norm=self.block_norm(index, "post_feedforward_layernorm"),
            activation="gelu_tanh",
        )

    @classmethod
    def with_ropes(cls, config: dict[str, Any], full: object, sliding: object) -> dict[str, Any]:
        # Some conversions add hidden_act, which transformers does not read for a Gemma.
        kept = {key: value for key, value in config.items() if key != "hidden_act"}
        ropes = {"rope": full, "sliding_rope": sliding}
        return kept | {key: completed_rope(stated, config) for key, stated in ropes.items()}


class Gemma3ForCausalLM(GemmaFamily):
    """Five blocks in six slide."""

    defaults: ClassVar = GemmaFamily.defaults | {
        "num_hidden_layers": 26,
        "vocab_size": 262_208,
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10_000,
    }

    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window_pattern: PositiveInt = 6
    use_bidirectional_attention: Literal[False] | None = None

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0

    def norm(self, name: str, size: int) -> RmsNorm:
        return RmsNorm(name, size, self.rms_norm_eps, plus=1)

    def block(self, index: int) -> list[Layer]:
        scale = 1 / math.sqrt(self.query_pre_attn_scalar)
        return [replace(self.normed_attention(index), scale=scale), self.normed_mlp(index)]

    @classmethod
    def gathered(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Here `rope_scaling` amends `rope_parameters`, and only for layers that do not slide."""
        by_kind = rope_object(config, "rope_parameters")
        full = rope_object(by_kind, "full_attention") or {"rope_type": "default"}
        local_theta = {"rope_theta": config["rope_local_base_freq"]}
        sliding = local_theta | rope_object(by_kind, "sliding_attention")
        return cls.with_ropes(config, full | rope_object(config, "rope_scaling"), sliding)


class Gemma3ForConditionalGeneration(Gemma3ForCausalLM):
    """As it is published from 4B up, beside a vision tower."""

    is_multimodal = True

    final_logit_softcapping: None = None  # transformers would ignore it here, and vLLM would not


def rope_object(settings: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(found := settings.get(key) or {}, dict):
        raise ValueError(f"{key} must be an object")
    return found
