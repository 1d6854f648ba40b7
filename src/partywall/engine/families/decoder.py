"""What decoder-only families have in common: the keys of config.json, and the usual layers."""

from abc import abstractmethod
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from partywall.engine.families.rope import RopeSettings, find_rope_settings, rope_frequencies
from partywall.engine.layers import Attention, Expert, GatedMlp, Layer, Rope
from partywall.engine.parameters import Linear, RmsNorm
from partywall.engine.spec import ModelSpec


class DecoderFamily(BaseModel):
    """The base of every family. Its fields are config.json's, under transformers' names."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    num_hidden_layers: int = Field(gt=0, le=2**10)
    hidden_size: int = Field(gt=0, le=2**16)
    intermediate_size: int = Field(gt=0, le=2**20)
    num_attention_heads: int = Field(gt=0, le=2**10)
    num_key_value_heads: PositiveInt | None = None
    head_dim: int | None = Field(None, gt=0, le=2**10)
    vocab_size: int = Field(gt=0, le=2**22)
    max_position_embeddings: int = Field(2048, gt=1)
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope: RopeSettings
    # Other values would need operations that no back end has.
    hidden_act: Literal["silu"] = "silu"
    quantization_config: None = None
    use_sliding_window: Literal[False] = False

    @abstractmethod
    def block(self, index: int) -> list[Layer]:
        """The layers that the checkpoint keeps under model.layers.INDEX."""

    def declare(self) -> ModelSpec:
        embedding = Linear("model.embed_tokens", self.hidden_size, self.vocab_size)
        own_head = Linear("lm_head", self.hidden_size, self.vocab_size)
        blocks = map(self.block, range(self.num_hidden_layers))
        return ModelSpec(
            embedding=embedding,
            layers=tuple(layer for block in blocks for layer in block),
            norm=self.norm("model.norm", self.hidden_size),
            lm_head=embedding if self.tie_word_embeddings else own_head,
            context=self.max_position_embeddings,
        )

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def norm(self, name: str, size: int) -> RmsNorm:
        return RmsNorm(name, size, self.rms_norm_eps)

    def attention(self, index: int, *, qkv_bias: bool = False, o_bias: bool = False) -> Attention:
        block = f"model.layers.{index}"
        queries = self.num_attention_heads * self.head_size
        keys = self.kv_heads * self.head_size
        return Attention(
            norm=self.norm(f"{block}.input_layernorm", self.hidden_size),
            q_proj=Linear(f"{block}.self_attn.q_proj", self.hidden_size, queries, qkv_bias),
            k_proj=Linear(f"{block}.self_attn.k_proj", self.hidden_size, keys, qkv_bias),
            v_proj=Linear(f"{block}.self_attn.v_proj", self.hidden_size, keys, qkv_bias),
            o_proj=Linear(f"{block}.self_attn.o_proj", queries, self.hidden_size, o_bias),
            head_size=self.head_size,
            rope=Rope(rope_frequencies(self.rope, self.head_size)),
        )

    def mlp(self, index: int, *, bias: bool = False) -> GatedMlp:
        block = f"model.layers.{index}"
        hidden = self.hidden_size
        return GatedMlp(
            norm=self.norm(f"{block}.post_attention_layernorm", hidden),
            expert=Expert(
                gate_proj=Linear(f"{block}.mlp.gate_proj", hidden, self.intermediate_size, bias),
                up_proj=Linear(f"{block}.mlp.up_proj", hidden, self.intermediate_size, bias),
                down_proj=Linear(f"{block}.mlp.down_proj", self.intermediate_size, hidden, bias),
            ),
        )

    @model_validator(mode="before")
    @classmethod
    def _gather_rope_settings(cls, config: dict[str, Any]) -> dict[str, Any]:
        return {**config, "rope": find_rope_settings(config)}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError("the size of a head must be even and positive")
        return self
