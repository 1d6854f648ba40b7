"""The text part of Gemma 4."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, NonNegativeInt

from partywall.engine.families.decoder import Count, Width
from partywall.engine.families.experts import stacked_experts
from partywall.engine.families.gemma3 import GemmaFamily, rope_object
from partywall.engine.layers import Attention, Layer, LayerInput, MixtureOfExperts, Rescale
from partywall.engine.parameters import Floats, Linear, RmsNorm, Stored
from partywall.engine.spec import LayerInputs, ModelSpec

_ROPES = {
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1_000_000,
        "partial_rotary_factor": 0.25,
    },
    "sliding_attention": {"rope_theta": 10_000},
}


class BlockHeads(BaseModel, frozen=True, extra="forbid"):
    """An entry of `per_layer_config`: what one block has in place of the model's sizes."""

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4ForCausalLM(GemmaFamily):
    """Blocks that do not slide have heads of their own size. The last may borrow earlier caches."""

    defaults: ClassVar = GemmaFamily.defaults | {
        "num_hidden_layers": 30,
        "vocab_size": 262_144,
        "sliding_window": 512,
    }

    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[int, BlockHeads] | None = None  # if it is there, in place of those two
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: int | None = Field(256, ge=0, le=2**12)
    vocab_size_per_layer_input: int = Field(262_144, ge=0, le=2**22)
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: int | None = None
    moe_intermediate_size: Width | None = None

    @property
    def first_borrower(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % 6 != 0

    def slides(self, index: int) -> bool:
        return index < self.num_hidden_layers - 1 and super().slides(index)

    def declare(self) -> ModelSpec:
        spec = super().declare()
        # Published checkpoints keep these for the borrowers too.
        unused = tuple(
            f"model.layers.{index}.self_attn.{module}."
            for index in range(self.first_borrower, self.num_hidden_layers)
            for module in ("k_proj", "v_proj", "k_norm")
        )
        return replace(spec, layer_inputs=self.layer_inputs(), unused=unused)

    def block(self, index: int) -> list[Layer]:
        borrows = index >= self.first_borrower
        attention = self.borrowing_attention(index) if borrows else self.own_attention(index)
        width = self.intermediate_size * (2 if borrows and self.use_double_wide_mlp else 1)
        mlp = self.mixture(index, width) if self.enable_moe_block else self.normed_mlp(index, width)
        rescale = Rescale(scalar=Floats(f"model.layers.{index}.layer_scalar", (1,)))
        return [attention, mlp, *self.layer_input(index), rescale]

    def as_in_block(self, index: int) -> Self:
        heads = BlockHeads()
        if "per_layer_config" in self.model_fields_set:
            heads = (self.per_layer_config or {}).get(index, heads)
        elif not self.slides(index):
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            heads = BlockHeads(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        return self.model_copy(update=heads.model_dump(exclude_none=True)).check_head_size()

    def own_attention(self, index: int) -> Attention:
        attention = self.as_in_block(index).normed_attention(index)
        is_one_projection = self.attention_k_eq_v and not self.slides(index)
        return replace(
            attention,
            v_proj=None if is_one_projection else attention.v_proj,
            v_norm=self.norm("", attention.head_size),
            scale=1,
        )

    def borrowing_attention(self, index: int) -> Attention:
        """It reads the last cache that a block of its kind keeps."""
        alike = [i for i in range(self.first_borrower) if self.slides(i) == self.slides(index)]
        own = self.own_attention(index)
        if not alike or (lender := self.own_attention(alike[-1])).head_size != own.head_size:
            raise ValueError(f"num_kv_shared_layers leaves layer {index} no cache of its kind")
        return replace(
            own,
            k_proj=lender.k_proj,
            v_proj=lender.v_proj,
            k_norm=lender.k_norm,
            borrows_cache=True,
        )

    def mixture(self, index: int, shared_width: int) -> MixtureOfExperts:
        count = self.num_experts
        width = self.moe_intermediate_size
        if not (count and width and self.top_k_experts):
            raise ValueError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        block = f"model.layers.{index}"
        hidden = self.hidden_size
        scale = Stored(f"{block}.router.scale", (hidden,))
        norm = RmsNorm(f"{block}.router", hidden, self.rms_norm_eps, scale, 1 / math.sqrt(hidden))
        mlp = self.normed_mlp(index, shared_width)
        return MixtureOfExperts(
            norm=self.block_norm(index, "pre_feedforward_layernorm_2"),
            router=replace(
                self.router(index, "router.proj", count, self.top_k_experts),
                norm=norm,
                expert_scales=Floats(f"{block}.router.per_expert_scale", (count,)),
            ),
            experts=stacked_experts(f"{block}.experts", count, hidden, width),
            activation=mlp.activation,
            routed_norm=self.block_norm(index, "post_feedforward_layernorm_2"),
            shared=replace(mlp, post_norm=self.block_norm(index, "post_feedforward_layernorm_1")),
            post_norm=mlp.post_norm,
        )

    def layer_inputs(self) -> LayerInputs | None:
        if not (size := self.hidden_size_per_layer_input):
            return None
        if self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must be no less than vocab_size")
        width = self.num_hidden_layers * size
        return LayerInputs(
            table=Linear("model.embed_tokens_per_layer", width, self.vocab_size_per_layer_input),
            proj=Linear("model.per_layer_model_projection", self.hidden_size, width),
            norm=self.norm("model.per_layer_projection_norm", size),
        )

    def layer_input(self, index: int) -> list[LayerInput]:
        if not (size := self.hidden_size_per_layer_input):
            return []
        block = f"model.layers.{index}"
        layer = LayerInput(
            index=index,
            gate_proj=Linear(f"{block}.per_layer_input_gate", self.hidden_size, size),
            proj=Linear(f"{block}.per_layer_projection", size, self.hidden_size),
            activation="gelu_tanh",
            post_norm=self.block_norm(index, "post_per_layer_input_norm"),
        )
        return [layer]

    @classmethod
    def gathered(cls, config: dict[str, Any]) -> dict[str, Any]:
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        by_kind = rope_object(config, key) or _ROPES
        if missing := _ROPES.keys() - by_kind.keys():
            raise ValueError(f"{key} must have {min(missing)}")
        return cls.with_ropes(config, by_kind["full_attention"], by_kind["sliding_attention"])


class Gemma4ForConditionalGeneration(Gemma4ForCausalLM):
    """As it is published, beside towers for vision and audio."""

    is_multimodal = True


class Gemma4UnifiedForCausalLM(Gemma4ForCausalLM):
    """The text part of the Gemma 4 that has no towers."""

    defaults: ClassVar = Gemma4ForCausalLM.defaults | {
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
    }

    hidden_size_per_layer_input: Literal[0] | None = 0
    enable_moe_block: Literal[False] = False


class Gemma4UnifiedForConditionalGeneration(Gemma4UnifiedForCausalLM):
    """As it is published."""

    is_multimodal = True
