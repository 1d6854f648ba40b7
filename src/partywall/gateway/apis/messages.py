"""The messages of a chat, as OpenAI's and Workers AI's routes take them.

A history comes back as its client kept it, with whatever other servers put on each message.
"""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from partywall.gateway.apis.fields import MOST_MESSAGES, MOST_TOOLS, Fields
from partywall.gateway.apis.typed import ONLY_TEXT, TextOr, Typed
from partywall.json_values import Json, at

Role = Literal["system", "developer", "user", "assistant"]

_MEDIA = ("image_url", "input_image", "input_audio", "audio_url", "video_url", "file", "input_file")
_NO_ID = "call_0"  # the older form of a call has none


def plain_message(role: str, content: str, **others: object) -> Json:
    """As a runtime takes it."""
    head = {"role": role, "content": content}
    return head | {name: value for name, value in others.items() if value}


def plain_call(identifier: str, name: str, arguments: str) -> Json:
    return {
        "id": identifier,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def as_json_text(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def custom_arguments(text: object) -> str:
    """A custom tool takes free text. The model sees a function of one string."""
    return str(as_json_text({"input": text}))


def _text_or_nothing(value: Any) -> str:
    return value if isinstance(value, str) else ""


Arguments = Annotated[str, BeforeValidator(as_json_text, json_schema_input_type=str | Json)]
Thought = Annotated[str, BeforeValidator(_text_or_nothing, json_schema_input_type=Any)]


class ContentPart(Typed):
    text: str = ""

    served_types = dict.fromkeys(
        ["text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"],
        ("text",),
    )
    # Other servers' reasoning, and LangChain's second copy of a call.
    harmless_types = frozenset({"thinking", "redacted_thinking", "reasoning", "tool_use"})
    refused_types = dict.fromkeys([*_MEDIA, "input_video", "input_video_reference"], ONLY_TEXT)
    synonyms = {"refusal": "text"}
    harmless = frozenset({"annotations", "logprobs", "parsed"})
    harmless |= {"cache_control", "prompt_cache_breakpoint"}
    checks_spelling = False

    @classmethod
    def in_usual_form(cls, value: Any) -> Any:
        return {"type": "text", "text": value} if isinstance(value, str) else value


Content = TextOr[ContentPart]


def text_of(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text for part in content if part.is_served)


class Function(Fields):
    name: str  # any that a model once made up
    arguments: Arguments = "{}"

    harmless = frozenset({"parsed_arguments"})
    checks_spelling = False


class PastCall(Fields):
    id: str = _NO_ID
    type: Literal["function", "custom", ""] = "function"
    function: Function

    harmless = frozenset({"index"})
    checks_spelling = False

    @model_validator(mode="before")
    @classmethod
    def _as_a_function(cls, value: Any) -> Any:
        match value:
            case {"function": dict()}:
                return value
            case {"custom": dict(custom), **rest}:
                arguments = custom_arguments(custom.get("input"))
                return rest | {"function": custom | {"input": None, "arguments": arguments}}
            case {"name": name, "arguments": arguments, **rest}:  # as ai/run gives it
                return rest | {"function": {"name": name, "arguments": arguments}}
        return value


class Message(Fields):
    role: Literal[Role, "tool", "function"]
    content: Content
    name: str = ""
    tool_calls: list[PastCall] = Field(default_factory=list, max_length=MOST_TOOLS, fail_fast=True)
    function_call: Function | None = None
    tool_call_id: str = ""
    reasoning_content: Thought = ""
    reasoning: Thought = ""  # vLLM's name for it
    refusal: Thought = ""

    harmless = frozenset({"annotations", "audio", "parsed", "cache_control"})
    checks_spelling = False

    @model_validator(mode="before")
    @classmethod
    def _may_be_silent(cls, value: Any) -> Any:
        is_silent = at(value, "content") is None
        if is_silent and at(value, "role") in ("assistant", "tool", "function"):
            return {**value, "content": ""}
        return value

    @model_validator(mode="after")
    def _suits_its_role(self) -> "Message":
        if (self.tool_calls or self.function_call) and self.role != "assistant":
            raise ValueError("only the assistant's messages can have `tool_calls`")
        if self.tool_call_id and self.role not in ("tool", "function"):
            raise ValueError("only a tool's messages can have `tool_call_id`")
        return self

    def plain(self) -> Json:
        calls = [plain_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        if self.function_call and not calls:
            calls = [plain_call(_NO_ID, self.function_call.name, self.function_call.arguments)]
        reasoning = self.reasoning_content or self.reasoning
        is_older_result = self.role == "function"
        return plain_message(
            "tool" if is_older_result else self.role,
            text_of(self.content) or self.refusal,
            name=self.name,
            tool_calls=calls,
            tool_call_id=self.tool_call_id or _NO_ID * is_older_result,
            reasoning_content=reasoning if self.role == "assistant" else "",
        )


Messages = Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
