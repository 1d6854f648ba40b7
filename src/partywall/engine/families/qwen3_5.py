"""The text part of Qwen3.5. For text, its multimodal RoPE is the ordinary one."""
# ruff: noqa: N801  (each class has its architecture's name)

from dataclasses import replace
from typing import ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from partywall.engine.families.decoder import Count, DecoderFamily, Width
from partywall.engine.families.experts import stacked_experts
from partywall.engine.layers import Attention, GatedDeltaNet, Layer, MixtureOfExperts
from partywall.engine.parameters import Floats, Linear, RmsNorm


class Qwen3_5ForCausalLM(DecoderFamily):
    """Three blocks in four have a gated delta net, and the fourth has gated attention."""

    rotates_part_of_a_head = True
    defaults: ClassVar = {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 248_320,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
    }

    attention_bias: bool = False
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: int = Field(4, gt=1, le=16)
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    # Published configs have these, and transformers takes them for granted.
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"

    def norm(self, name: str, size: int) -> RmsNorm:
        return RmsNorm(name, size, self.rms_norm_eps, plus=1)

    def block(self, index: int) -> list[Layer]:
        attends = (index + 1) % self.full_attention_interval == 0
        if self.layer_types is not None:
            attends = self.layer_types[index] == "full_attention"
        mixer = self.gated_attention(index) if attends else self.delta_net(index)
        return [mixer, self.feed_forward(index)]

    def gated_attention(self, index: int) -> Attention:
        bias = self.attention_bias
        attention = self.attention(index, qkv_bias=bias, o_bias=bias, qk_norm=True)
        with_gates = replace(attention.q_proj, outputs=2 * attention.q_proj.outputs)
        return replace(attention, q_proj=with_gates, gated=True)

    def delta_net(self, index: int) -> GatedDeltaNet:
        module = f"model.layers.{index}.linear_attn"
        hidden = self.hidden_size
        heads = self.linear_num_value_heads
        values = heads * self.linear_value_head_dim
        channels = 2 * self.linear_num_key_heads * self.linear_key_head_dim + values
        return GatedDeltaNet(
            norm=self.block_norm(index, "input_layernorm"),
            qkv_proj=Linear(f"{module}.in_proj_qkv", hidden, channels),
            z_proj=Linear(f"{module}.in_proj_z", hidden, values),
            b_proj=Linear(f"{module}.in_proj_b", hidden, heads, keeps_16_bits=True),
            a_proj=Linear(f"{module}.in_proj_a", hidden, heads, keeps_16_bits=True),
            conv=Floats(f"{module}.conv1d.weight", (channels, 1, self.linear_conv_kernel_dim)),
            a_log=Floats(f"{module}.A_log", (heads,)),
            dt_bias=Floats(f"{module}.dt_bias", (heads,)),
            # The only norm whose weights are not stored less one.
            head_norm=RmsNorm(f"{module}.norm", self.linear_value_head_dim, self.rms_norm_eps),
            out_proj=Linear(f"{module}.out_proj", values, hidden),
            key_size=self.linear_key_head_dim,
        )

    def feed_forward(self, index: int) -> Layer:
        return self.mlp(index)

    @model_validator(mode="after")
    def _check_delta_nets(self) -> Self:
        self.check_one_for_each_layer("layer_types")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return self


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    """With a mixture of experts for each MLP, and a shared expert behind a gate."""

    defaults: ClassVar = Qwen3_5ForCausalLM.defaults | {
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_key_value_heads": 2,
    }

    num_experts: Count = 256
    num_experts_per_tok: int = 8
    moe_intermediate_size: Width = 512
    shared_expert_intermediate_size: Width = 512
    norm_topk_prob: Literal[True] = True
    mlp_only_layers: list[int] | None = Field(None, max_length=0)

    def feed_forward(self, index: int) -> Layer:
        module = f"model.layers.{index}.mlp"
        hidden = self.hidden_size
        count = self.num_experts
        router = self.router(index, "mlp.gate", count, self.num_experts_per_tok)
        return MixtureOfExperts(
            norm=router.norm,
            router=router,
            experts=stacked_experts(f"{module}.experts", count, hidden, self.moe_intermediate_size),
            shared=self.mlp(index, "mlp.shared_expert", self.shared_expert_intermediate_size),
            shared_gate=Linear(f"{module}.shared_expert_gate", hidden, 1, keeps_16_bits=True),
        )


class Qwen3_5ForConditionalGeneration(Qwen3_5ForCausalLM):
    """As it is published, beside a vision tower."""

    is_multimodal = True


class Qwen3_5MoeForConditionalGeneration(Qwen3_5MoeForCausalLM):
    """As it is published, beside a vision tower."""

    is_multimodal = True
