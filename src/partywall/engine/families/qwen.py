"""The dense Qwen models."""

from dataclasses import replace

from partywall.engine.families.decoder import DecoderFamily
from partywall.engine.layers import Layer


class Qwen2ForCausalLM(DecoderFamily):
    """As Llama, with biases on the queries, keys and values."""

    def block(self, index: int) -> list[Layer]:
        return [self.attention(index, qkv_bias=True), self.mlp(index)]


class Qwen3ForCausalLM(DecoderFamily):
    """As Llama, with each head's query and key normalised."""

    attention_bias: bool = False

    @property
    def head_size(self) -> int:
        return self.head_dim or 128

    def block(self, index: int) -> list[Layer]:
        attention = replace(
            self.attention(index, qkv_bias=self.attention_bias, o_bias=self.attention_bias),
            q_norm=self.norm(f"model.layers.{index}.self_attn.q_norm", self.head_size),
            k_norm=self.norm(f"model.layers.{index}.self_attn.k_norm", self.head_size),
        )
        return [attention, self.mlp(index)]
