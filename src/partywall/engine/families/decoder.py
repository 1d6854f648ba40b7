"""What decoder-only families have in common: the keys of config.json, and the usual layers."""

from abc import abstractmethod
from collections.abc import Sized
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, field_validator, model_validator

from partywall.engine.families.experts import separate_expert
from partywall.engine.families.rope import RopeSettings, completed_rope, declare_rope, stated_rope
from partywall.engine.layers import Attention, GatedMlp, Layer, Router
from partywall.engine.parameters import Linear, RmsNorm
from partywall.engine.spec import ModelSpec

Count = Annotated[int, Field(gt=0, le=2**10)]  # of layers, heads or experts, or a head's size
Width = Annotated[int, Field(gt=0, le=2**20)]


class DecoderFamily(BaseModel):
    """The base of every family. Its fields are config.json's, under transformers' names."""

    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)

    # transformers' own for this family, where they differ from those of the fields below.
    defaults: ClassVar[dict[str, Any]] = {}
    is_multimodal: ClassVar[bool] = False  # so its settings are under `text_config`
    rotates_part_of_a_head: ClassVar[bool] = False

    # First, since these would explain any other fault. No back end has the operations.
    quantization_config: object = None
    hidden_act: Literal["silu"] = "silu"
    is_causal: Literal[True] = True

    num_hidden_layers: Count
    hidden_size: int = Field(gt=0, le=2**16)
    intermediate_size: Width
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    vocab_size: int = Field(gt=0, le=2**22)
    max_position_embeddings: int = Field(gt=1, lt=2**63)
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope: RopeSettings

    @abstractmethod
    def block(self, index: int) -> list[Layer]:
        """The layers that the checkpoint keeps under model.layers.INDEX.

        Raises ValueError, with the reason, if the settings do not fit together.
        """

    def declare(self) -> ModelSpec:
        embedding = Linear("model.embed_tokens", self.hidden_size, self.vocab_size)
        own_head = Linear("lm_head", self.hidden_size, self.vocab_size)
        blocks = map(self.block, range(self.num_hidden_layers))
        return ModelSpec(
            embedding=embedding,
            layers=tuple(layer for block in blocks for layer in block),
            norm=self.norm("model.norm", self.hidden_size),
            lm_head=embedding if self.tie_word_embeddings else own_head,
            context=self.context,
        )

    @property
    def context(self) -> int:
        """Those who add YaRN to a config are seldom told to raise max_position_embeddings."""
        rope = self.rope
        stretched = rope.factor * rope.original_max_position_embeddings
        return max(self.max_position_embeddings, int(stretched) if rope.rope_type == "yarn" else 0)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def window(self, index: int) -> int | None:
        return None

    def norm(self, name: str, size: int) -> RmsNorm:
        return RmsNorm(name, size, self.rms_norm_eps)

    def block_norm(self, index: int, name: str) -> RmsNorm:
        return self.norm(f"model.layers.{index}.{name}", self.hidden_size)

    def attention(
        self, index: int, *, qkv_bias: bool = False, o_bias: bool = False, qk_norm: bool = False
    ) -> Attention:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        module = f"model.layers.{index}.self_attn"
        queries = self.num_attention_heads * self.head_size
        keys = self.kv_heads * self.head_size
        return Attention(
            norm=self.block_norm(index, "input_layernorm"),
            q_proj=Linear(f"{module}.q_proj", self.hidden_size, queries, qkv_bias),
            k_proj=Linear(f"{module}.k_proj", self.hidden_size, keys, qkv_bias),
            v_proj=Linear(f"{module}.v_proj", self.hidden_size, keys, qkv_bias),
            o_proj=Linear(f"{module}.o_proj", queries, self.hidden_size, o_bias),
            head_size=self.head_size,
            rope=declare_rope(self.rope, self.head_size),
            window=self.window(index),
            q_norm=self.norm(f"{module}.q_norm", self.head_size) if qk_norm else None,
            k_norm=self.norm(f"{module}.k_norm", self.head_size) if qk_norm else None,
        )

    def mlp(
        self, index: int, module: str = "mlp", width: int | None = None, *, bias: bool = False
    ) -> GatedMlp:
        name = f"model.layers.{index}.{module}"
        return GatedMlp(
            norm=self.block_norm(index, "post_attention_layernorm"),
            expert=separate_expert(name, self.hidden_size, width or self.intermediate_size, bias),
        )

    def router(self, index: int, module: str, experts: int, top_k: int) -> Router:
        if not 0 < top_k <= experts:
            raise ValueError(f"a token cannot go to {top_k} of {experts} experts")
        name = f"model.layers.{index}.{module}"
        return Router(
            norm=self.block_norm(index, "post_attention_layernorm"),
            proj=Linear(name, self.hidden_size, experts, keeps_16_bits=True),
            top_k=top_k,
        )

    def check_head_size(self) -> Self:
        if self.head_size % 2 or not self.head_size:
            raise ValueError("the size of a head must be even and positive")
        return self

    def check_one_for_each_layer(self, key: str) -> None:
        listed: Sized | None = getattr(self, key)
        if listed is not None and len(listed) < self.num_hidden_layers:
            raise ValueError(f"{key} must have an entry for each of the layers")

    @classmethod
    def gathered(cls, config: dict[str, Any]) -> dict[str, Any]:
        """With the fields that are not simply keys of the config."""
        return config | {"rope": completed_rope(stated_rope(config), config)}

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, config: dict[str, Any]) -> dict[str, Any]:
        defaults = {"max_position_embeddings": 2048, **cls.defaults}
        if cls.is_multimodal:
            config = _text_part(config, defaults)
        return cls.gathered(defaults | config)

    @field_validator("quantization_config")
    @classmethod
    def _refuse_quantised(cls, stated: object) -> None:
        if stated is not None:
            raise ValueError("its weights are quantised, and must be bf16, f16 or f32")

    @field_validator("rope", "sliding_rope", check_fields=False)
    @classmethod
    def _check_rotated_part(cls, rope: RopeSettings) -> RopeSettings:
        """Elsewhere transformers either fails on the factor, or ignores it as vLLM does not."""
        is_honoured = cls.rotates_part_of_a_head or rope.rope_type == "proportional"
        if rope.partial_rotary_factor != 1 and not is_honoured:
            raise ValueError("this architecture has no partial_rotary_factor")
        return rope

    @model_validator(mode="after")
    def _check_head_size(self) -> Self:
        return self.check_head_size()


def _text_part(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Two settings may stand at either level."""
    if not isinstance(text := config.get("text_config"), dict):
        raise ValueError("text_config must be an object")
    outer = defaults | config
    unset = {"quantization_config": None, "tie_word_embeddings": False}
    return text | {key: outer.get(key) or text.get(key) or value for key, value in unset.items()}
