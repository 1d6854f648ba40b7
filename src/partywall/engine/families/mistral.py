"""Mistral and Ministral."""

from typing import ClassVar

from partywall.engine.families.windowed import WindowedFamily
from partywall.engine.layers import Layer


class MistralForCausalLM(WindowedFamily):
    """As Llama, with a window in every layer unless `sliding_window` is null."""

    defaults: ClassVar = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}

    def block(self, index: int) -> list[Layer]:
        return [self.attention(index), self.mlp(index)]


class MinistralForCausalLM(MistralForCausalLM):
    """transformers' name for a Mistral that has `layer_types`."""
