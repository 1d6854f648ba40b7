"""The body of a request to /v1/responses. Nothing is stored, so each brings its whole history."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from partywall.errors import RequestError
from partywall.gateway.apis.fields import (
    MOST_MESSAGES,
    Fields,
    Label,
    TokenCount,
    ToolName,
    TopLogprobs,
    only,
    text_in,
)
from partywall.gateway.apis.messages import Role, plain_call, plain_message
from partywall.gateway.apis.openai.completion_bodies import Hints, OpenAiBody
from partywall.gateway.apis.thinking import Effort, ThinkingFields
from partywall.gateway.apis.tools import AnyToolChoice, ReplyFormat, Tools, make_output_format
from partywall.json_values import Json, at
from partywall.runtimes.job import Chat, Generation

_LOGPROBS = "message.output_text.logprobs"
_REQUIRED = {
    "message": {"role", "content"},
    "function_call": {"call_id", "name", "arguments"},
    "function_call_output": {"call_id", "output"},
    "reasoning": set(),
}

Text = Annotated[str, text_in("input_text", "output_text", "reasoning_text", "text")]


class Item(Fields):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Role = "assistant"
    content: Text = ""
    call_id: Label = ""
    name: ToolName = ""
    arguments: str = ""
    output: Text = ""
    # Clients send a reply back as they got it.
    id: str = ""
    status: str = ""
    phase: str = ""
    summary: list[Any] = []
    parsed_arguments: Any = None

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> "Item":
        if missing := _REQUIRED[self.type] - self.model_fields_set:
            raise ValueError(f"a {self.type} needs `{min(missing)}`")
        return self

    def thought(self) -> str:
        """Of a reasoning item. Some clients keep its text as the summary."""
        summaries = (at(part, "text") for part in self.summary)
        return self.content or "\n".join(text for text in summaries if isinstance(text, str))


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


Items = Annotated[list[Item], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]


class TextOptions(Fields):
    format: ReplyFormat | None = None
    verbosity: Annotated[str, only("medium")] = "medium"


class ReasoningOptions(Fields):
    effort: Effort | None = None
    summary: Literal["auto"] = "auto"  # the reasoning is given whole


class ResponseBody(OpenAiBody, Hints, ThinkingFields):
    input: Annotated[Items, BeforeValidator(_as_items, json_schema_input_type=str | Items)]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: AnyToolChoice | None = None
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    top_logprobs: TopLogprobs = 0
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(
        [], fail_fast=True
    )
    truncation: Literal["disabled"] = "disabled"
    background: Annotated[bool, only(False)] = False

    def generation(self) -> Generation:
        self._check_stream_options()
        output_format = make_output_format(
            self.tools, self.tool_choice, self.parallel_tool_calls, self.text.format, "text.format"
        )
        effort = self.reasoning.effort
        chat = Chat(self._messages(), output_format, effort, self.template_options(effort))
        scored = self.top_logprobs or _LOGPROBS in self.include
        if scored and output_format.tools:
            message = "Logprobs cannot go with `tools` here; use /v1/chat/completions."
            raise RequestError(message, param="top_logprobs", code="unsupported_parameter")
        return self.make_generation(
            [chat], self.max_output_tokens, self.top_logprobs if scored else None
        )

    def _messages(self) -> list[Json]:
        messages = [plain_message("system", self.instructions)] if self.instructions else []
        thoughts = []  # that no message has yet taken
        for item in self.input:
            match item.type:
                case "reasoning":
                    thoughts.append(item.thought())
                    continue
                case "message":
                    messages.append(plain_message(item.role, item.content))
                case "function_call_output":
                    messages.append(plain_message("tool", item.output, tool_call_id=item.call_id))
                case "function_call":
                    if not messages or messages[-1]["role"] != "assistant":
                        messages.append(plain_message("assistant", ""))
                    call = plain_call(item.call_id, item.name, item.arguments)
                    messages[-1].setdefault("tool_calls", []).append(call)
            # Reasoning belongs to the message or the call that it led to.
            if any(thoughts) and (last := messages[-1])["role"] == "assistant":
                whole = [last.get("reasoning_content"), *thoughts]
                last["reasoning_content"] = "\n".join(filter(None, whole))
            thoughts = []
        if not messages:
            raise RequestError("`input` has no message.", param="input")
        return messages
