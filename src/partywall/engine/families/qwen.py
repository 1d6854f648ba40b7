"""Qwen2 and Qwen3."""

from dataclasses import replace
from typing import Any, ClassVar

from pydantic import AliasChoices, Field, PositiveInt

from partywall.engine.families.decoder import Count, Width
from partywall.engine.families.experts import stacked_experts
from partywall.engine.families.windowed import WindowedFamily
from partywall.engine.layers import Layer, MixtureOfExperts


class Qwen2ForCausalLM(WindowedFamily):
    """As Llama, with biases on the queries, keys and values. Its later layers may slide."""

    defaults: ClassVar = {"max_position_embeddings": 32_768}

    max_window_layers: int = 28  # despite its name, how many have no window

    def slides_by_default(self, index: int) -> bool:
        return index >= self.max_window_layers

    def block(self, index: int) -> list[Layer]:
        return [self.attention(index, qkv_bias=True), self.mlp(index)]

    @classmethod
    def gathered(cls, config: dict[str, Any]) -> dict[str, Any]:
        if not config.get("use_sliding_window"):
            config = config | {"sliding_window": None, "layer_types": None, "max_window_layers": 0}
        return super().gathered(config)


class Qwen3ForCausalLM(Qwen2ForCausalLM):
    """With each head's query and key normalised, in place of the biases."""

    attention_bias: bool = False

    @property
    def head_size(self) -> int:
        return self.head_dim or 128

    def block(self, index: int) -> list[Layer]:
        bias = self.attention_bias
        attention = self.attention(index, qkv_bias=bias, o_bias=bias, qk_norm=True)
        return [attention, self.feed_forward(index)]

    def feed_forward(self, index: int) -> Layer:
        return self.mlp(index)


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    """With a mixture of experts for each MLP, or for some. A window is in every layer."""

    defaults: ClassVar = Qwen3ForCausalLM.defaults | {
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
    }

    num_experts: Count = Field(
        128, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: int = 8
    moe_intermediate_size: Width = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def slides(self, index: int) -> bool:
        return True

    def feed_forward(self, index: int) -> Layer:
        if index in (self.mlp_only_layers or []) or (index + 1) % self.decoder_sparse_step:
            return self.mlp(index)
        count = self.num_experts
        module = f"model.layers.{index}.mlp.experts"
        router = self.router(index, "mlp.gate", count, self.num_experts_per_tok)
        return MixtureOfExperts(
            norm=router.norm,
            router=replace(router, renormalises=self.norm_topk_prob),
            experts=stacked_experts(module, count, self.hidden_size, self.moe_intermediate_size),
        )
