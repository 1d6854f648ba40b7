"""Llama, and models such as SmolLM2 that are published under its architecture."""

from typing import Literal

from partywall.engine.families.decoder import DecoderFamily
from partywall.engine.layers import Layer


class LlamaForCausalLM(DecoderFamily):
    """Attention and a gated MLP in every block."""

    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: Literal[False] = False

    def block(self, index: int) -> list[Layer]:
        return [
            self.attention(index, qkv_bias=self.attention_bias, o_bias=self.attention_bias),
            self.mlp(index, bias=self.mlp_bias),
        ]
