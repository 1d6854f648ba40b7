"""The bodies of chat and text completion requests."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field, WithJsonSchema

from partywall.errors import RequestError
from partywall.gateway.apis.chat_options import ChatOptions
from partywall.gateway.apis.completion_body import Body, Choices, TopLogprobs
from partywall.gateway.apis.fields import WHOLE, Fields, Only, TokenCount, is_tokens
from partywall.gateway.apis.messages import Messages
from partywall.gateway.apis.structured_outputs import StructuredFields
from partywall.runtimes.job import Generation, Prompt

_DEFAULT_COMPLETION_TOKENS = 16
_ONLY_TEXT_OUT = "models here write only text; leave it out"
_OTHER_NAMES = dict.fromkeys(["max_output_tokens", "max_new_tokens", "n_predict"], "max_tokens")


def _prompts_of(value: Any) -> list[Prompt]:
    if isinstance(value, str) or is_tokens(value):
        return [value]
    if isinstance(value, list) and all(isinstance(one, str) or is_tokens(one) for one in value):
        return value
    raise ValueError("it should be a string, a list of token ids, or a list of either")


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = True

    harmless = frozenset({"continuous_usage_stats"})


class OpenAiBody(Body):
    model: str
    stream_options: StreamOptions = StreamOptions()
    store: bool = False  # nothing is

    harmless = frozenset({"metadata", "service_tier", "storage_routing", "cache_control"})
    harmless |= {"prompt_cache_options", "prompt_cache_retention"}
    refused = {"moderation": "nothing is moderated here; check the text before and after"}

    def model_name(self, path_params: Mapping[str, str]) -> str:
        return self.model

    def passed_over(self) -> Iterator[str]:
        yield from super().passed_over()
        if self.store:
            yield "store"
        if not self.stream and "stream_options" in self.model_fields_set:
            yield "stream_options"


class ChatBody(OpenAiBody, ChatOptions):
    messages: Messages
    n: Choices = 1
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    include_reasoning: bool = True
    modalities: Annotated[list[str], Field(fail_fast=True), Only(["text"], _ONLY_TEXT_OUT)] = []

    synonyms = _OTHER_NAMES
    harmless = frozenset({"verbosity", "prediction", "separate_reasoning", "stream_reasoning"})
    refused = {
        "audio": _ONLY_TEXT_OUT,
        "web_search_options": "nothing is searched here; offer a function that searches",
        "echo": "use /v1/completions",
        "best_of": "use `n`, and compare their logprobs",
        **dict.fromkeys(["system", "instructions"], "put it in a message with the role system"),
        **dict.fromkeys(["prompt", "input"], "put it in `messages`"),
    }

    def generation(self) -> Generation:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            message = "`max_tokens` and `max_completion_tokens` differ; give only one."
            raise RequestError(message, param="max_tokens")
        chat = self.chat([message.plain() for message in self.messages])
        top_logprobs = self.top_logprobs if self.logprobs else None
        return self.make_generation([chat], next(iter(limits), None), top_logprobs, n=self.n)


class TextBody(OpenAiBody, StructuredFields):
    prompt: Annotated[
        Any, AfterValidator(_prompts_of), WithJsonSchema({"type": ["string", "array"]})
    ]
    n: Choices = 1
    max_tokens: Annotated[int, Field(ge=0), WHOLE] = _DEFAULT_COMPLETION_TOKENS
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None
    add_special_tokens: Annotated[bool, Only(True, "send the prompt as token ids")] = True

    synonyms = _OTHER_NAMES | {"max_completion_tokens": "max_tokens"}
    refused = {
        "suffix": "write the model's own fill-in-the-middle tokens in `prompt`",
        "top_logprobs": "give their number as `logprobs`",
        **dict.fromkeys(["messages", "tools"], "use /v1/chat/completions"),
    }

    def generation(self) -> Generation:
        if self.best_of not in (None, self.n):
            raise RequestError("`best_of` is supported only when it equals `n`.", param="best_of")
        return self.make_generation(
            self.prompt,
            self.max_tokens,
            self.logprobs,
            n=self.n,
            text_format=self.reply_format(),
            echo=self.echo,
        )
