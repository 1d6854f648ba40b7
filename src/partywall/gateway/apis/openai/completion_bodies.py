"""The bodies of chat and text completion requests."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, WithJsonSchema

from partywall.errors import RequestError
from partywall.gateway.apis.completion_body import Body
from partywall.gateway.apis.fields import MOST_CHOICES, Fields, TokenCount, TopLogprobs, only
from partywall.gateway.apis.messages import Messages
from partywall.gateway.apis.thinking import Effort, ThinkingFields
from partywall.gateway.apis.tools import AnyToolChoice, ReplyFormat, Tools, make_output_format
from partywall.runtimes.job import Chat, Generation, Prompt

_DEFAULT_COMPLETION_TOKENS = 16


def _prompts_of(value: Any) -> list[Prompt]:
    def is_tokens(item: Any) -> bool:
        return isinstance(item, list) and all(type(token) is int for token in item)

    if isinstance(value, str) or is_tokens(value):
        return [value]
    if isinstance(value, list) and all(isinstance(one, str) or is_tokens(one) for one in value):
        return value
    raise ValueError("it should be a string, a list of token ids, or a list of either")


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Annotated[bool, only(False)] = False
    continuous_usage_stats: bool = False  # a hint, which load generators send


class OpenAiBody(Body):
    model: str
    stream_options: StreamOptions | None = None

    def model_name(self, path_params: Mapping[str, str]) -> str:
        return self.model

    @property
    def wants_usage_chunk(self) -> bool:
        return self.stream_options is not None and self.stream_options.include_usage

    def _check_stream_options(self) -> None:
        if self.stream_options is not None and not self.stream:
            raise RequestError(
                "`stream_options` needs `stream` to be true.", param="stream_options"
            )


class Hints(Fields):
    """They change nothing."""

    metadata: Annotated[dict[str, str], Field(fail_fast=True)] | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None
    service_tier: Literal["auto", "default", "flex", "scale", "priority"] = "auto"
    store: Annotated[bool, only(False)] = False


class ChatBody(OpenAiBody, Hints, ThinkingFields):
    messages: Messages
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Tools = Field(default_factory=list)
    tool_choice: AnyToolChoice | None = None
    parallel_tool_calls: bool = True
    response_format: ReplyFormat | None = None
    reasoning_effort: Effort | None = None
    modalities: Annotated[list[str], Field(fail_fast=True), only(["text"])] | None = None
    verbosity: Annotated[str, only("medium")] = "medium"

    def generation(self) -> Generation:
        self._check_stream_options()
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            message = "`max_tokens` and `max_completion_tokens` differ; give only one."
            raise RequestError(message, param="max_tokens")
        output_format = make_output_format(
            self.tools, self.tool_choice, self.parallel_tool_calls, self.response_format
        )
        messages = [message.plain() for message in self.messages]
        effort = self.reasoning_effort
        chat = Chat(messages, output_format, effort, self.template_options(effort))
        top_logprobs = self.top_logprobs if self.logprobs else None
        return self.make_generation([chat], next(iter(limits), None), top_logprobs, n=self.n)


class TextBody(OpenAiBody):
    prompt: Annotated[
        Any, AfterValidator(_prompts_of), WithJsonSchema({"type": ["string", "array"]})
    ]
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: int = Field(_DEFAULT_COMPLETION_TOKENS, ge=0)
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Annotated[str, only("")] = ""

    def generation(self) -> Generation:
        self._check_stream_options()
        if self.best_of not in (None, self.n):
            raise RequestError("`best_of` is supported only when it equals `n`.", param="best_of")
        return self.make_generation(
            self.prompt, self.max_tokens, self.logprobs, n=self.n, echo=self.echo
        )
