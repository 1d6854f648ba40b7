"""SmolLM3."""

from dataclasses import replace
from typing import ClassVar

from pydantic import PositiveInt

from partywall.engine.families.windowed import WindowedFamily
from partywall.engine.layers import Layer, Rope


class SmolLM3ForCausalLM(WindowedFamily):
    """As Llama, with no RoPE in every fourth block."""

    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rope_theta": 2_000_000,
        "tie_word_embeddings": True,
        "sliding_window": None,
    }

    attention_bias: bool = False
    mlp_bias: bool = False
    no_rope_layers: list[bool] | None = None  # despite its name, true where there is RoPE
    no_rope_layer_interval: PositiveInt = 4
    use_sliding_window: bool = False

    def has_rope(self, index: int) -> bool:
        self.check_one_for_each_layer("no_rope_layers")
        if self.no_rope_layers is None:
            return (index + 1) % self.no_rope_layer_interval != 0
        return self.no_rope_layers[index]

    def slides_by_default(self, index: int) -> bool:
        return self.use_sliding_window and not self.has_rope(index)

    def block(self, index: int) -> list[Layer]:
        attention = self.attention(index, qkv_bias=self.attention_bias, o_bias=self.attention_bias)
        return [
            attention if self.has_rope(index) else replace(attention, rope=Rope()),
            self.mlp(index, bias=self.mlp_bias),
        ]
