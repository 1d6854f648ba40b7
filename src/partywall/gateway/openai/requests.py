"""The bodies of chat and text completion requests. A field that is not here is refused."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from partywall.engine.options import Options
from partywall.errors import RequestError
from partywall.runtimes.protocol import Chat, Generation, Prompt

MOST_CHOICES = 128
MOST_TOP_LOGPROBS = 20
_DEFAULT_COMPLETION_TOKENS = 16


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: item for name, item in value.items() if item is not None}


def _text_of(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        match part:
            case {"type": "text", "text": str()}:
                pass
            case {"type": str(kind)} if kind != "text":
                raise ValueError(f"only parts of type 'text' are supported, not {kind[:40]!r}")
            case _:
                raise ValueError('each part should be {"type": "text", "text": "..."}')
    return "\n".join(part["text"] for part in content)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts_of(value: Any) -> list[Prompt]:
    def is_tokens(item: Any) -> bool:
        return isinstance(item, list) and all(type(token) is int for token in item)

    if isinstance(value, str) or is_tokens(value):
        return [value]
    if isinstance(value, list) and all(isinstance(one, str) or is_tokens(one) for one in value):
        return value
    raise ValueError("it should be a string, a list of token ids, or a list of either")


def _token_id(key: str) -> str:
    if not (key.isascii() and key.isdigit() and len(key) <= 10):
        raise ValueError("each key should be a token id")
    return key


def _only(*allowed: object) -> AfterValidator:
    """For a field that clients send with a value that asks for nothing."""

    def check(value: Any) -> Any:
        if value not in allowed:
            raise ValueError("this value is not supported")
        return value

    return AfterValidator(check)


Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenCount = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=MOST_TOP_LOGPROBS)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
Bias = dict[Annotated[str, AfterValidator(_token_id)], Annotated[float, Field(ge=-100, le=100)]]


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Annotated[bool, _only(False)] = False


class CompletionBody(Fields):
    model: str
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)  # vLLM's clients send -1 for "all"
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Bias = Field(default_factory=dict, max_length=1024)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[StopString], BeforeValidator(_as_list)] = Field(
        default_factory=list, max_length=16
    )
    ignore_eos: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    user: str | None = None  # a hint, which changes nothing

    @property
    def wants_usage_chunk(self) -> bool:
        return self.stream_options is not None and self.stream_options.include_usage

    def generation(self) -> Generation:
        raise NotImplementedError

    def _generation(
        self, prompts: list[Prompt], max_tokens: int | None, top_logprobs: int | None, echo: bool
    ) -> Generation:
        if self.stream_options is not None and not self.stream:
            raise RequestError(
                "`stream_options` needs `stream` to be true.", param="stream_options"
            )
        if len(prompts) * self.n > MOST_CHOICES:
            message = f"A request may have {MOST_CHOICES} choices, counting `n` for each prompt."
            raise RequestError(message, param="prompt")
        options = Options(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=max(0, self.top_k),
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            seed=self.seed,
            stop=tuple(self.stop),
            ignore_eos=self.ignore_eos,
            top_logprobs=top_logprobs,
            echo=echo,
        )
        return Generation(prompts, self.n, options, self.stream)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_text_of)]
    name: str | None = None
    # Clients send a reply back as they got it.
    annotations: Annotated[list[Any], _only([])] | None = None
    tool_calls: Annotated[list[Any], _only([])] | None = None

    @model_validator(mode="before")
    @classmethod
    def _assistant_may_be_silent(cls, value: Any) -> Any:
        match value:
            case {"role": "assistant"} if value.get("content") is None:
                return {**value, "content": ""}
        return value

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


class ChatBody(CompletionBody):
    messages: list[Message] = Field(min_length=1)
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    # Hints, which change nothing.
    metadata: dict[str, str] | None = None
    parallel_tool_calls: bool = True
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    modalities: Annotated[list[str], _only(["text"])] | None = None
    response_format: Annotated[dict[str, Any], _only({"type": "text"})] | None = None
    service_tier: Literal["auto", "default"] = "auto"
    store: Annotated[bool, _only(False)] = False
    tool_choice: Annotated[Any, _only("none", "auto")] = "none"
    tools: Annotated[list[Any], _only([])] | None = None

    def generation(self) -> Generation:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            message = "`max_tokens` and `max_completion_tokens` differ; give only one."
            raise RequestError(message, param="max_tokens")
        return self._generation(
            [Chat([message.for_template() for message in self.messages])],
            max_tokens=next(iter(limits), None),
            top_logprobs=self.top_logprobs if self.logprobs else None,
            echo=False,
        )


class TextBody(CompletionBody):
    prompt: Annotated[Any, AfterValidator(_prompts_of)]
    max_tokens: int = Field(_DEFAULT_COMPLETION_TOKENS, ge=0)
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Annotated[str, _only("")] = ""

    def generation(self) -> Generation:
        if self.best_of not in (None, self.n):
            raise RequestError("`best_of` is supported only when it equals `n`.", param="best_of")
        return self._generation(self.prompt, self.max_tokens, self.logprobs, self.echo)
