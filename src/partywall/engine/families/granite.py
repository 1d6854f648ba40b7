"""IBM's Granite models, except those with Mamba layers."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field, PositiveFloat, field_validator

from partywall.engine.families.decoder import DecoderFamily
from partywall.engine.families.experts import fused_expert, stacked_experts
from partywall.engine.layers import Attention, GatedMlp, Layer, MixtureOfExperts, Rope
from partywall.engine.parameters import Stored
from partywall.engine.spec import ModelSpec

_FUSED = ("input_linear.weight", "output_linear.weight")


class GraniteForCausalLM(DecoderFamily):
    """As Llama, with multipliers on the embedding, the scores, each layer and the logits."""

    attention_bias: bool = False
    mlp_bias: bool = False
    embedding_multiplier: PositiveFloat = 1
    attention_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1

    def declare(self) -> ModelSpec:
        return replace(
            super().declare(),
            embedding_multiplier=self.embedding_multiplier,
            logits_multiplier=1 / self.logits_scaling,
        )

    def block(self, index: int) -> list[Layer]:
        layers = (self.scaled_attention(index), self.feed_forward(index))
        return [replace(layer, multiplier=self.residual_multiplier) for layer in layers]

    def scaled_attention(self, index: int) -> Attention:
        attention = self.attention(index, qkv_bias=self.attention_bias, o_bias=self.attention_bias)
        return replace(attention, scale=self.attention_multiplier)

    def feed_forward(self, index: int) -> Layer:
        return self.mlp(index, bias=self.mlp_bias)


class GraniteMoeForCausalLM(GraniteForCausalLM):
    """With a mixture of experts for each MLP."""

    num_local_experts: int = Field(8, ge=0, le=2**10)
    num_experts_per_tok: int = 2

    def feed_forward(self, index: int) -> Layer:
        count = self.num_local_experts
        module = f"model.layers.{index}.block_sparse_moe"
        router = self.router(
            index, "block_sparse_moe.router.layer", count, self.num_experts_per_tok
        )
        return MixtureOfExperts(
            norm=router.norm,
            router=router,
            experts=stacked_experts(
                module, count, self.hidden_size, self.intermediate_size, _FUSED
            ),
            shared=self.shared_mlp(index),
        )

    def shared_mlp(self, index: int) -> GatedMlp | None:
        return None


class GraniteMoeSharedForCausalLM(GraniteMoeForCausalLM):
    """With an MLP that every token goes to, beside its experts or in their place."""

    shared_intermediate_size: int = Field(0, ge=0, le=2**20)

    def feed_forward(self, index: int) -> Layer:
        if not self.num_local_experts and (shared := self.shared_mlp(index)):
            return shared
        return super().feed_forward(index)

    def shared_mlp(self, index: int) -> GatedMlp | None:
        if not (width := self.shared_intermediate_size):
            return None
        module = f"model.layers.{index}.shared_mlp"
        gate_up = Stored(f"{module}.{_FUSED[0]}", (2 * width, self.hidden_size))
        down = Stored(f"{module}.{_FUSED[1]}", (self.hidden_size, width))
        return replace(self.mlp(index), expert=fused_expert(module, gate_up, down))


class GraniteMoeHybridForCausalLM(GraniteMoeSharedForCausalLM):
    """Granite 4, if all of its layers are attention."""

    defaults: ClassVar = {"shared_intermediate_size": 1024, "layer_types": None}

    layer_types: list[str] | None
    position_embedding_type: Literal["rope", "nope"] | None = None

    def scaled_attention(self, index: int) -> Attention:
        attention = super().scaled_attention(index)
        has_rope = self.position_embedding_type == "rope"
        return attention if has_rope else replace(attention, rope=Rope())

    @field_validator("layer_types")
    @classmethod
    def _refuse_mamba(cls, kinds: list[str] | None) -> list[str]:
        if not kinds or set(kinds) - {"attention", "full_attention"}:
            raise ValueError("it has Mamba layers")
        return kinds
