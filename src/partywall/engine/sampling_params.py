"""What a request may ask of each of its choices."""

from collections.abc import Mapping
from dataclasses import field, replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from partywall.values import immutable

FinishReason = Literal["stop", "length", "tool_calls"]


class SamplingDefaults(BaseModel):
    """What a model's generation_config.json may set, for requests that do not."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    temperature: float | None = Field(default=None, ge=0, le=5)
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=2)


MODEL_DEFAULTS = frozenset(SamplingDefaults.model_fields)


@immutable
class SamplingParams:
    """How a choice is sampled and when it stops. The names are OpenAI's and vLLM's."""

    max_tokens: int | None = None  # None: until the context is full
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, repr=False)
    seed: int | None = None
    stop: tuple[str, ...] = field(default=(), repr=False)
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None: no logprobs at all
    echo: bool = False
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = field(default=(), repr=False)
    allowed_token_ids: tuple[int, ...] = field(default=(), repr=False)  # none: all are
    bad_words: tuple[str, ...] = field(default=(), repr=False)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    unstated: frozenset[str] = frozenset()  # those of MODEL_DEFAULTS that are left to the model
    ends_at_context: bool = False  # a `max_tokens` that does not fit is no error
    names_its_stop: bool = False  # the caller is told which stop string ended a choice

    @property
    def forbids_tokens(self) -> bool:
        return bool(self.min_tokens or self.allowed_token_ids or self.bad_words)

    def taken_from(self, defaults: SamplingDefaults) -> dict[str, Any]:
        """Those that change anything."""
        values = {name: getattr(defaults, name) for name in sorted(self.unstated)}
        return {
            name: max(0, value)
            for name, value in values.items()
            if value is not None and max(0, value) != getattr(self, name)
        }

    def filled_from(self, defaults: SamplingDefaults) -> "SamplingParams":
        return replace(self, **self.taken_from(defaults), unstated=frozenset())
