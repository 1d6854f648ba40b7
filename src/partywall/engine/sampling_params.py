"""What a request may ask of each of its choices."""

from collections.abc import Mapping
from dataclasses import field
from typing import Literal

from partywall.values import immutable

FinishReason = Literal["stop", "length", "tool_calls"]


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
