"""The messages of Anthropic's API and their blocks, and the plain messages that they amount to."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

from pydantic import Field, model_validator

from partywall.gateway.apis.anthropic.client_tools import ChangedTool
from partywall.gateway.apis.fields import Fields, refusal
from partywall.gateway.apis.messages import as_json_text, plain_call, plain_message
from partywall.gateway.apis.typed import ONLY_TEXT, TextOr, Typed
from partywall.json_values import Json, at

# Nothing checks a thought's signature. Where the thought is to be omitted, this carries it.
_SIGNATURE = "pw1:"
# Claude Code opens its system prompt with one that differs each time, and so would spoil the cache.
_BILLING = "x-anthropic-billing-header"
_HOSTED = ["web_search", "web_fetch", "code_execution", "bash_code_execution", "tool_search"]
_HOSTED += ["text_editor_code_execution", "mcp", "advisor"]


def signature_for(omitted: str) -> str:
    return _SIGNATURE + base64.b64encode(omitted.encode()).decode()


class TextBlock(Typed):
    """Or a document, or a search result, that is only text."""

    text: str = ""
    content: TextOr["TextBlock"] = ""
    title: str = ""
    source: str = ""
    context: str = ""
    tool_name: str = ""

    served_types = {
        "text": ["text"],
        "document": ["content"],
        "search_result": ["content"],
        "tool_reference": ["tool_name"],
    }
    harmless_types = frozenset({_BILLING, "browser_state"})
    refused_types = {"image": ONLY_TEXT}
    harmless = frozenset({"cache_control", "citations", "parsed_output", "media_type"})
    checks_spelling = False

    @classmethod
    def in_usual_form(cls, value: Any) -> Any:
        match value:
            case {"type": "text", "text": str(text)} if _is_only_for_billing(text):
                return {"type": _BILLING}
            case {"type": "document", "source": {"type": "text" | "content", **source}}:
                content = source.pop("data", None) or source.get("content", "")
                return source | value | {"source": None, "content": content}
            case {"type": "document"}:
                raise refusal(f"it is not plain text, and {ONLY_TEXT}", "source")
        return value

    def as_text(self) -> str:
        parts = [self.title, self.source, self.context, text_in(self.content), self.tool_name]
        return self.text or "\n".join(filter(None, parts))


def _is_only_for_billing(text: str) -> bool:
    return text.startswith(f"{_BILLING}:") and "\n" not in text.strip()


def text_in(content: str | list[TextBlock]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(block.as_text() for block in content if block.is_served)


_PROSE = {*TextBlock.served_types, "compaction"}


class Block(TextBlock):
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    is_error: bool = False
    tool: ChangedTool | None = None
    tool_changes: list["Block"] = Field(default_factory=list, fail_fast=True)

    served_types = {
        **TextBlock.served_types,
        "thinking": ["thinking"],
        "tool_use": ["id", "name"],
        "tool_result": ["tool_use_id"],
        "tool_addition": ["tool"],
        "tool_removal": ["tool"],
        "compaction": [],  # its summary is read as text
    }
    # What only Anthropic's servers can read, and what their own tools did in earlier turns.
    harmless_types = TextBlock.harmless_types | {f"{tool}_tool_result" for tool in _HOSTED}
    harmless_types |= {"redacted_thinking", "server_tool_use", "mcp_tool_use"}
    harmless_types |= {"mcp_tool_listing", "fallback"}
    refused_types = {
        **TextBlock.refused_types,
        "container_upload": "no code runs here; send the file's text",
    }
    harmless = frozenset({"caller", "toolset_name", "status", "encrypted_content"})

    def thought(self) -> str:
        with suppress(ValueError):
            if not self.thinking and self.signature.startswith(_SIGNATURE):
                return base64.b64decode(self.signature.removeprefix(_SIGNATURE)).decode()
        return self.thinking

    def result(self) -> Json:
        text = f"Error: {self.as_text()}" if self.is_error else self.as_text()
        return plain_message("tool", text, tool_call_id=self.tool_use_id)


def changes_in(content: str | list[Block]) -> Iterator[tuple[str, ChangedTool]]:
    for block in [] if isinstance(content, str) else content:
        yield from changes_in(block.tool_changes)
        if block.tool:
            yield block.type, block.tool


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: TextOr[Block]
    clear_at: Literal["never", "next_user_message"] = "never"

    harmless = frozenset({"output_config"})
    checks_spelling = False

    @model_validator(mode="before")
    @classmethod
    def _system_may_be_silent(cls, value: Any) -> Any:
        is_silent = at(value, "role") == "system" and value.get("content") is None
        return value | {"content": []} if is_silent else value

    def plain(self) -> Iterator[Json]:
        """Each result of a tool is a message of its own, ahead of the user's words."""
        if isinstance(self.content, str):
            yield plain_message(self.role, self.content)
            return
        blocks = self.content
        results = [block.result() for block in blocks if block.type == "tool_result"]
        yield from results
        text = text_in([block for block in blocks if block.type in _PROSE])
        if self.role == "assistant":
            uses = (block for block in blocks if block.type == "tool_use")
            calls = [plain_call(use.id, use.name, as_json_text(use.input)) for use in uses]
            thought = "\n".join(filter(None, (block.thought() for block in blocks)))
            yield plain_message(self.role, text, tool_calls=calls, reasoning_content=thought)
        elif text or (self.role == "user" and not results):
            yield plain_message(self.role, text)


def merged(messages: Iterator[Json]) -> list[Json]:
    """Anthropic takes turns of one role as one turn, and many templates refuse them apart."""
    runs: list[list[Json]] = []
    for message in messages:
        if runs and message["role"] == runs[-1][0]["role"] != "tool":
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[0] if len(run) == 1 else _joined(run) for run in runs]


def _joined(run: list[Json]) -> Json:
    def all_of(name: str) -> str:
        return "\n\n".join(filter(None, (at(message, name) for message in run)))

    calls = [call for message in run for call in message.get("tool_calls", [])]
    thought = all_of("reasoning_content")
    return plain_message(
        run[0]["role"], all_of("content"), tool_calls=calls, reasoning_content=thought
    )
