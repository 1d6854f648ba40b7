"""GLM-4.7-Flash, which is built as DeepSeek-V3 is."""

import math
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from partywall.engine.families.decoder import Count, DecoderFamily, Width
from partywall.engine.families.experts import stacked_experts
from partywall.engine.families.rope import declare_rope, yarn_magnitude
from partywall.engine.layers import LatentAttention, Layer, MixtureOfExperts
from partywall.engine.parameters import Floats, Linear, RmsNorm, Stored
from partywall.engine.spec import ModelSpec

_LATENT_EPSILON = 1e-6  # transformers does not give these two norms rms_norm_eps


class Glm4MoeLiteForCausalLM(DecoderFamily):
    """Latent attention, and after the first block, a mixture of experts with shared ones."""

    defaults: ClassVar = {"max_position_embeddings": 202_752, "rms_norm_eps": 1e-5}

    attention_bias: bool = False
    q_lora_rank: Width | None = 768
    kv_lora_rank: int = Field(512, gt=0, le=2**12)
    qk_nope_head_dim: Count = 192
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 256
    rope_interleave: bool = True
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    first_k_dense_replace: NonNegativeInt = 1
    n_routed_experts: Count = 64
    n_shared_experts: int = Field(1, ge=0, le=2**4)
    num_experts_per_tok: int = 4
    moe_intermediate_size: Width = 1536
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.8
    num_nextn_predict_layers: int = Field(1, ge=0, le=2**4)
    # A router chooses among all the experts, by one rule.
    n_group: Literal[1] = 1
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    scoring_func: Literal["sigmoid"] = "sigmoid"

    @property
    def head_size(self) -> int:
        """Of the part that is rotated."""
        return self.qk_rope_head_dim

    def declare(self) -> ModelSpec:
        """The blocks for multi-token prediction follow the model's own."""
        first = self.num_hidden_layers
        drafting = range(first, first + self.num_nextn_predict_layers)
        return replace(super().declare(), unused=tuple(f"model.layers.{i}." for i in drafting))

    def block(self, index: int) -> list[Layer]:
        self.check_one_for_each_layer("mlp_layer_types")
        is_dense = index < self.first_k_dense_replace
        if self.mlp_layer_types is not None:
            is_dense = self.mlp_layer_types[index] == "dense"
        return [self.latent_attention(index), self.mlp(index) if is_dense else self.mixture(index)]

    def latent_attention(self, index: int) -> LatentAttention:
        module = f"model.layers.{index}.self_attn"
        hidden = self.hidden_size
        bias = self.attention_bias
        heads = self.num_attention_heads
        latent = self.kv_lora_rank
        rank = self.q_lora_rank
        query = self.qk_nope_head_dim + self.qk_rope_head_dim
        into_latent, out_of_latent = zip(
            *(self._kv_b(module, h) for h in range(heads)), strict=True
        )
        is_scaled = self.rope.rope_type != "default"
        magnitude = yarn_magnitude(self.rope, self.rope.mscale_all_dim) if is_scaled else 1
        return LatentAttention(
            norm=self.block_norm(index, "input_layernorm"),
            q_a_proj=Linear(f"{module}.q_a_proj", hidden, rank, bias) if rank else None,
            q_a_norm=RmsNorm(f"{module}.q_a_layernorm", rank, _LATENT_EPSILON) if rank else None,
            q_proj=Linear(f"{module}.{'q_b' if rank else 'q'}_proj", rank or hidden, heads * query),
            kv_a_proj=Linear(f"{module}.kv_a_proj_with_mqa", hidden, latent + self.head_size, bias),
            kv_a_norm=RmsNorm(f"{module}.kv_a_layernorm", latent, _LATENT_EPSILON),
            into_latent=into_latent,
            out_of_latent=out_of_latent,
            o_proj=Linear(f"{module}.o_proj", heads * self.v_head_dim, hidden, bias),
            rope=replace(declare_rope(self.rope, self.head_size), interleaved=self.rope_interleave),
            scale=magnitude * magnitude / math.sqrt(query),
        )

    def _kv_b(self, module: str, head: int) -> tuple[Linear, Linear]:
        """One head's rows of kv_b_proj: its keys', and then its values'."""
        name = f"{module}.kv_b_proj"
        latent = self.kv_lora_rank
        key = self.qk_nope_head_dim
        rows = key + self.v_head_dim
        shape = (self.num_attention_heads * rows, latent)
        keys = Stored(f"{name}.weight", shape, head * rows, transposed=True)
        values = Stored(f"{name}.weight", shape, head * rows + key)
        return (
            Linear(f"{name}.{head}.keys", key, latent, stored=keys),
            Linear(f"{name}.{head}.values", latent, self.v_head_dim, stored=values),
        )

    def mixture(self, index: int) -> MixtureOfExperts:
        module = f"model.layers.{index}.mlp"
        count = self.n_routed_experts
        width = self.moe_intermediate_size
        shared_width = width * self.n_shared_experts
        router = replace(
            self.router(index, "mlp.gate", count, self.num_experts_per_tok),
            scoring="sigmoid",
            choice_bias=Floats(f"{module}.gate.e_score_correction_bias", (count,)),
            renormalises=self.norm_topk_prob,
            multiplier=self.routed_scaling_factor,
        )
        return MixtureOfExperts(
            norm=router.norm,
            router=router,
            experts=stacked_experts(f"{module}.experts", count, self.hidden_size, width),
            shared=self.mlp(index, "mlp.shared_experts", shared_width) if shared_width else None,
        )
