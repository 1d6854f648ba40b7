"""A model's sizes and constants, read from its config.json."""

from decimal import Context, Decimal, localcontext
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from partywall.engine import _native
from partywall.engine.checkpoint import read_json
from partywall.errors import SetupError

_CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_TWO_PI = Decimal("6.283185307179586476925286766559005768394")


class Rope(BaseModel, frozen=True):
    rope_type: Literal["default", "linear", "llama3"] = "default"
    rope_theta: PositiveFloat = 10_000.0
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192

    def turns(self, head_size: int) -> list[float]:
        """Turns per position for each rotated pair. Decimal, unlike libm, is the same anywhere."""
        with localcontext(Context(prec=40)):
            plain = (
                Decimal(self.rope_theta) ** (Decimal(-pair) / head_size) / _TWO_PI
                for pair in range(0, head_size, 2)
            )
            return [self._scaled(float(turns)) for turns in plain]

    def _scaled(self, turns: float) -> float:
        if self.rope_type == "default":
            return turns
        cycles = turns * self.original_max_position_embeddings
        if self.rope_type == "linear" or cycles <= self.low_freq_factor:
            return turns / self.factor
        if cycles >= self.high_freq_factor:
            return turns
        kept = (cycles - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return turns * (kept + (1 - kept) / self.factor)


class Architecture(BaseModel, frozen=True):
    layers: int = Field(alias="num_hidden_layers", gt=0, le=2**10)
    hidden: int = Field(alias="hidden_size", gt=0, le=2**16)
    intermediate: int = Field(alias="intermediate_size", gt=0, le=2**20)
    heads: int = Field(alias="num_attention_heads", gt=0, le=2**10)
    stated_kv_heads: PositiveInt | None = Field(None, alias="num_key_value_heads")
    stated_head_size: int | None = Field(None, alias="head_dim", gt=0, le=2**10)
    vocabulary: int = Field(alias="vocab_size", gt=0, le=2**22)
    context: int = Field(2048, alias="max_position_embeddings", gt=1)
    epsilon: PositiveFloat = Field(1e-6, alias="rms_norm_eps")
    tied: bool = Field(False, alias="tie_word_embeddings")
    rope: Rope
    model_type: Literal["llama", "qwen2", "qwen3"]
    # Settings that would change the arithmetic, and that the kernels do not have.
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    quantization_config: None = None
    use_sliding_window: Literal[False] = False

    @property
    def biased(self) -> bool:
        return self.model_type == "qwen2"

    @property
    def normed_heads(self) -> bool:
        return self.model_type == "qwen3"

    @property
    def kv_heads(self) -> int:
        return self.stated_kv_heads or self.heads

    @property
    def head_size(self) -> int:
        usual = 128 if self.model_type == "qwen3" else self.hidden // self.heads
        return self.stated_head_size or usual

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError("the size of a head must be even and positive")
        return self

    def native_shape(self) -> _native.Shape:
        return _native.Shape(
            layers=self.layers,
            hidden=self.hidden,
            intermediate=self.intermediate,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            vocabulary=self.vocabulary,
            tied=self.tied,
            biased=self.biased,
            normed_heads=self.normed_heads,
            epsilon=self.epsilon,
            turns=self.rope.turns(self.head_size),
        )


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    config = read_json(path)
    name = _CLASSES.get(str(config.get("model_type")))
    if name is None or (config.get("architectures") or [name]) != [name]:
        raise SetupError(
            f"{path}: unsupported architecture {config.get('architectures')} "
            f"(model_type {config.get('model_type')!r}); "
            f"only {', '.join(_CLASSES.values())} can be served"
        )
    try:
        return Architecture.model_validate({**config, "rope": _rope_settings(config)})
    except ValidationError as error:
        problem = error.errors()[0]
        key = problem["loc"][-1] if problem["loc"] else "setting"
        reason = problem["msg"].removeprefix("Value error, ")
        raise SetupError(f"{path}: unsupported {key}: {reason}") from error


def _rope_settings(config: dict[str, Any]) -> object:
    """transformers has kept these in several places over the years."""
    nested = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(nested, dict):
        return nested
    outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    return {"rope_type": nested.get("type", "default"), **outer, **nested}
