"""The items of a Responses request's `input`, and the messages that they amount to."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from partywall.gateway.apis.fields import MOST_MESSAGES
from partywall.gateway.apis.messages import (
    Arguments,
    Content,
    Role,
    custom_arguments,
    plain_call,
    plain_message,
    text_of,
)
from partywall.gateway.apis.openai.response_tools import ResponseTools
from partywall.gateway.apis.tools import name_within
from partywall.gateway.apis.typed import Typed
from partywall.json_values import Json, at

NOTHING_IS_STORED = "nothing is stored here; send the whole history as `input`, with `store` false"
_HOSTED_CALLS = ["web_search", "file_search", "code_interpreter", "image_generation", "mcp"]
_HOSTED_CALLS += ["tool_search"]
_ANSWERED_CALLS = ["computer", "local_shell", "shell", "apply_patch", "clock"]
_ANSWERED_CALLS += ["video_metadata", "video_read"]


class Item(Typed):
    type: str = "message"
    role: Role = "assistant"
    content: Content = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Arguments = ""
    input: str = ""
    output: Content = ""
    summary: list[Any] = []
    tools: ResponseTools = []

    served_types = {
        "message": ["content", "role"],
        "function_call": ["arguments", "call_id", "name"],
        "function_call_output": ["output"],
        "custom_tool_call": ["call_id", "input", "name"],
        "custom_tool_call_output": ["call_id", "output"],
        "reasoning": [],
        "additional_tools": ["tools"],
        "tool_search_output": ["tools"],
    }
    # What another server's own tools did in earlier turns.
    harmless_types = frozenset(
        {
            *(f"{tool}_call" for tool in (*_HOSTED_CALLS, *_ANSWERED_CALLS)),
            *(f"{tool}_call_output" for tool in _ANSWERED_CALLS),
            *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
            *("program", "program_output", "reasoning_deadline", "current_time_reminder"),
        }
    )
    refused_types = {
        "item_reference": NOTHING_IS_STORED,
        "compaction": "only its maker can read it; send the whole history, or a summary as text",
        "compaction_trigger": "nothing is compacted here; ask the model for a summary",
        "configuration_update": "only the request's own fields count; set those",
    }
    refuses_other_types = False
    harmless = frozenset({"id", "status", "phase", "encrypted_content", "parsed_arguments"})
    harmless |= {"async", "caller", "execution"}
    checks_spelling = False

    @classmethod
    def in_usual_form(cls, value: Any) -> Any:
        given = isinstance(value, dict) and {name for name, one in value.items() if one is not None}
        return {"type": "item_reference"} if given == {"id"} else value

    def thought(self) -> str:
        """Of a reasoning item. Some clients keep its text as the summary."""
        summaries = (at(part, "text") for part in self.summary)
        return text_of(self.content) or "\n".join(one for one in summaries if isinstance(one, str))

    def call(self) -> Json:
        is_custom = self.type == "custom_tool_call"
        arguments = custom_arguments(self.input) if is_custom else self.arguments
        return plain_call(self.call_id, name_within(self.namespace, self.name), arguments)


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


_Items = Annotated[list[Item], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
Input = Annotated[_Items, BeforeValidator(_as_items, json_schema_input_type=str | _Items)]


def messages_in(items: Iterable[Item]) -> list[Json]:
    messages: list[Json] = []
    thoughts = []  # that no message has yet taken
    for item in items:
        match item.type:
            case "message":
                messages.append(plain_message(item.role, text_of(item.content)))
            case "function_call_output" | "custom_tool_call_output":
                output = text_of(item.output)
                messages.append(plain_message("tool", output, tool_call_id=item.call_id))
            case "function_call" | "custom_tool_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append(plain_message("assistant", ""))
                messages[-1].setdefault("tool_calls", []).append(item.call())
            case kind:
                thoughts += [item.thought()] if kind == "reasoning" else []
                continue
        # Reasoning belongs to the message or the call that it led to.
        if any(thoughts) and (last := messages[-1])["role"] == "assistant":
            whole = [last.get("reasoning_content"), *thoughts]
            last["reasoning_content"] = "\n".join(filter(None, whole))
        thoughts = []
    return messages
