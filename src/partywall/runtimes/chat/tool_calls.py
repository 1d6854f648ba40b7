"""How a model is told of tools, and shown earlier calls, where its template does not do that."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from partywall.json_values import Json
from partywall.runtimes.chat.call_styles import NAME, TAGGED, CallStyle

Messages = Sequence[Mapping[str, Any]]

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write its name and its arguments in JSON, like this:
<tool_call>
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
</tool_call>"""


def with_arguments_parsed(messages: Messages) -> list[Json]:
    """Templates expect objects, where the API has text."""

    def parsed(call: Json) -> Json:
        with suppress(ValueError):
            arguments = from_json(call["function"]["arguments"], cache_strings=False)
            return call | {"function": call["function"] | {"arguments": arguments}}
        return call

    return [
        {**m, "tool_calls": list(map(parsed, m["tool_calls"]))} if "tool_calls" in m else {**m}
        for m in messages
    ]


def as_plain_chat(messages: Messages, tools: Sequence[Json]) -> list[Json]:
    """Tools, calls and results as ordinary text, for a template that has no place for them."""
    plain: list[Json] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] != "tool":
            plain.append(_with_calls_spelled(message, TAGGED))
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        if before and before["role"] == "tool":
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    if tools:
        instructions = _INSTRUCTIONS.format(tools="\n".join(map(_json, tools)))
        if plain[0]["role"] in ("system", "developer"):
            plain[0]["content"] += f"\n\n{instructions}"
        else:
            plain.insert(0, {"role": "system", "content": instructions})
    return plain


def with_calls_in_text(
    messages: Messages, style: CallStyle, result_role: str, as_own: Callable[[str], str]
) -> list[Json]:
    """For a template that describes tools, and has no place for a call.

    `as_own` lets the style's special tokens through, as the template's own.
    """
    return [
        {**one, "role": result_role}
        if one["role"] == "tool"
        else _with_calls_spelled(one, style, as_own)
        for one in messages
    ]


def one_call_at_a_time(messages: Messages) -> list[Json]:
    """For a template that refuses two calls in a message. Each is followed by a result."""
    apart: list[Json] = []
    waiting: list[Json] = []
    for message in messages:
        if message["role"] != "tool":
            first, *others = message.get("tool_calls") or [None]
            apart += [*waiting, {**message, "tool_calls": [first]} if others else {**message}]
            waiting = [{"role": "assistant", "content": "", "tool_calls": [one]} for one in others]
        else:
            apart += [{**message}, *waiting[:1]]
            waiting = waiting[1:]
    return apart + waiting


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _spelled(calls: Sequence[Json], style: CallStyle, as_own: Callable[[str], str] = str) -> str:
    """In a style whose arguments are JSON."""
    if not calls:
        return ""
    head = as_own(style.heads[0])
    ending = as_own(style.endings[0])
    functions = (call["function"] for call in calls)
    written = (
        head.replace(f'"{NAME}"', json.dumps(one["name"])) + _json(one["arguments"]) + ending
        for one in functions
    )
    return as_own(style.starts[0]) + as_own(style.between).join(written) + as_own(style.closing)


def _with_calls_spelled(
    message: Mapping[str, Any], style: CallStyle, as_own: Callable[[str], str] = str
) -> Json:
    calls = _spelled(message.get("tool_calls", []), style, as_own)
    separator = "\n" if calls and message["content"] else ""
    others = {name: value for name, value in message.items() if name != "tool_calls"}
    return others | {"content": message["content"] + separator + calls}
