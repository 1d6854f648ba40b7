"""How a model is told of tools, and how it writes a call."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from pydantic_core import from_json

from partywall.json_values import Json

Messages = Sequence[Mapping[str, Any]]

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, write its name and its arguments in JSON, like this:
<tool_call>
{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}
</tool_call>"""


@dataclass(frozen=True)
class CallStyle:
    opening: str
    arguments_key: str
    ending: str

    @property
    def is_bare(self) -> bool:
        """With no tags, calls are the whole of the reply."""
        return not self.opening

    def head(self, name: str) -> str:
        """All that comes before the arguments."""
        return f'{self.opening}{{"name": {json.dumps(name)}, "{self.arguments_key}": '


TAGGED = CallStyle("<tool_call>\n", "arguments", "}\n</tool_call>")  # Qwen
BARE = CallStyle("", "parameters", "}")  # Llama 3


def native_style(template: str) -> CallStyle | None:
    """None if the template knows nothing of tools, or only in a style that is not here."""
    if "<tool_call>" in template:
        return TAGGED
    return BARE if "tool_calls" in template and '"parameters"' in template else None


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
            calls = map(_spelled, message.get("tool_calls", []))
            content = "\n".join(filter(None, [message["content"], *calls]))
            plain.append({k: v for k, v in message.items() if k != "tool_calls"})
            plain[-1]["content"] = content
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


def with_one_opening(messages: Messages, roles: Collection[str] = ("system",)) -> Messages:
    """Joins the system messages that open a chat. Agents send several, and templates take one."""
    opening = list(takewhile(lambda message: message["role"] in roles, messages))
    if len(opening) < 2:
        return messages
    text = "\n\n".join(message["content"] for message in opening)
    return [{**opening[0], "content": text}, *messages[len(opening) :]]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _spelled(call: Json) -> str:
    function = call["function"]
    return TAGGED.head(function["name"]) + _json(function["arguments"]) + TAGGED.ending
