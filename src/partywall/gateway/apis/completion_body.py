"""Body has the sampling fields, which every API's request for a completion takes."""

from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from partywall.engine.sampling_params import MODEL_DEFAULTS, SamplingParams
from partywall.errors import RequestError
from partywall.gateway.apis.fields import WHOLE, Only
from partywall.gateway.apis.request_body import RequestBody
from partywall.runtimes.job import Generation, Prompt
from partywall.runtimes.output_format import FREE_TEXT, OutputFormat

MOST_CHOICES = 128
MOST_STOPS = 64
_MOST_TOKEN_IDS = 1024
_LARGEST_BIAS = 100.0


def _token_id(key: str) -> str:
    if not (key.isascii() and key.strip().isdigit() and len(key) <= 10):
        raise ValueError("each key should be a token id")
    return key


def _as_bias(value: Any) -> Any:
    """llama.cpp's clients send pairs, and false for a ban. PHP writes an empty map as a list."""
    if isinstance(value, list) and all(type(one) is list and len(one) == 2 for one in value):
        value = {str(token): bias for token, bias in value}
    if isinstance(value, dict) and len(value) <= _MOST_TOKEN_IDS:
        return {key: -_LARGEST_BIAS if one is False else one for key, one in value.items()}
    return value


def _as_strings(value: Any) -> Any:
    """An empty one stops nothing, and comes of a setting that was left blank."""
    value = [value] if isinstance(value, str) else value
    return [one for one in value if one not in ("", None)] if isinstance(value, list) else value


Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20), WHOLE]
Choices = Annotated[int, Field(ge=1, le=MOST_CHOICES), WHOLE]
TokenIds = Annotated[list[int], Field(max_length=_MOST_TOKEN_IDS, fail_fast=True)]
Bias = Annotated[
    dict[Annotated[str, AfterValidator(_token_id)], float],
    Field(max_length=_MOST_TOKEN_IDS, fail_fast=True),
    BeforeValidator(_as_bias),
]
Strings = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=MOST_STOPS, fail_fast=True),
    BeforeValidator(_as_strings, json_schema_input_type=str | list[str]),
]


def _no(way_out: str, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, way_out)


class Body(RequestBody):
    """The base of every request for a completion."""

    stream: bool = False
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: Annotated[int, Field(ge=-1), WHOLE] = 0  # vLLM's clients send -1 for "all"
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=2)
    logit_bias: Bias = Field(default_factory=dict)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), WHOLE] | None = None
    stop: Strings = Field(default_factory=list)
    ignore_eos: bool = False
    min_tokens: Annotated[int, Field(ge=0), WHOLE] = 0
    stop_token_ids: TokenIds = Field(default_factory=list)
    allowed_token_ids: TokenIds = Field(default_factory=list)
    bad_words: Strings = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    typical_p: Annotated[float, Only(1, "use `top_p` or `min_p`")] = 1

    # Those that a request may leave to the model's generation_config.json.
    left_to_the_model: ClassVar[frozenset[str]] = MODEL_DEFAULTS
    synonyms = {
        "stop_sequences": "stop",
        "no_stop_trim": "include_stop_str_in_output",
        "repeat_penalty": "repetition_penalty",
        "min_new_tokens": "min_tokens",
        "random_seed": "seed",
    }
    harmless = frozenset(
        {
            *("length_penalty", "early_stopping"),  # they act only in a beam search
            *("spaces_between_special_tokens", "stream_interval", "truncation_side"),
            *(
                "cache_prompt",
                "id_slot",
                "timings_per_token",
                "keep_alive",
                "thinking_token_budget",
            ),
        }
    )
    refused = {
        **_no("use `n`, and compare their logprobs", "use_beam_search"),
        **_no("nothing is cut to fit; shorten the prompt", "truncate_prompt_tokens"),
        **_no("use /v1/completions with `echo` and `logprobs`", "prompt_logprobs"),
        **_no("use `logprobs`", "logprob_token_ids", "n_probs", "return_tokens_as_token_ids"),
        **_no("an embedded model's receipt has them", "return_token_ids"),
        **_no("use `stop`", "stop_regex"),
        **_no("use `top_p` or `min_p`", "mirostat", "top_a", "xtc_probability", "samplers"),
        **_no("use `repetition_penalty`", "dry_multiplier", "repetition_detection"),
        **_no("use an embedding model", "return_hidden_states"),
        **_no("send the prompt as text", "prompt_embeds", "input_ids", "mm_payload"),
        **_no(
            "no request may reach into the engine; leave it out",
            *("kv_transfer_params", "ec_transfer_params", "vllm_xargs", "logits_processors"),
            *("custom_logit_processor", "custom_params", "session_params", "chat_template"),
        ),
    }

    def make_generation(
        self,
        prompts: list[Prompt],
        max_tokens: int | None,
        top_logprobs: int | None = None,
        *,
        n: int = 1,
        text_format: OutputFormat = FREE_TEXT,
        **others: Any,
    ) -> Generation:
        """With the sampling fields that every API has, and any `others` of SamplingParams."""
        if len(prompts) * n > MOST_CHOICES:
            message = f"A request may have {MOST_CHOICES} choices, counting `n` for each prompt."
            raise RequestError(message, param="prompt")
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise RequestError("`min_tokens` is more than the reply may have.", param="min_tokens")
        sampling = SamplingParams(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=max(0, self.top_k),
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias={
                int(token): max(-_LARGEST_BIAS, min(bias, _LARGEST_BIAS))
                for token, bias in self.logit_bias.items()
            },
            seed=self.seed,
            stop=tuple(self.stop),
            ignore_eos=self.ignore_eos,
            top_logprobs=top_logprobs,
            min_tokens=self.min_tokens,
            stop_token_ids=tuple(self.stop_token_ids),
            allowed_token_ids=tuple(self.allowed_token_ids),
            bad_words=tuple(self.bad_words),
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            unstated=self.left_to_the_model - self.model_fields_set,
            **others,
        )
        generation = Generation(prompts, n, sampling, self.stream, text_format=text_format)
        if generation.output_format:
            self._refuse_what_fights_a_grammar()
        return generation

    def _refuse_what_fights_a_grammar(self) -> None:
        """Between the two, a reply could be left with no token to choose."""
        for name in ("ignore_eos", "min_tokens", "allowed_token_ids", "bad_words"):
            if getattr(self, name):
                message = f"`{name}` cannot go with tools or a schema, whose replies must end."
                raise RequestError(message, param=name)
