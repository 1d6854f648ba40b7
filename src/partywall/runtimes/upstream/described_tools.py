"""Tool calls on an engine whose chat template has no place for tools, or that parses no calls.

The tools are described in the system message, as on the embedded runtime. A call that is required
is asked for as JSON under a schema. Calls are passed on whole, once the reply has ended.
"""

import json
import re
from dataclasses import replace
from itertools import permutations
from typing import Any

from pydantic_core import from_json

from partywall.engine.detokenizer import split_at
from partywall.json_values import Json, at, items
from partywall.runtimes.chat import tool_calls
from partywall.runtimes.chat.call_styles import TAGGED
from partywall.runtimes.chat.grammar import MOST_CALLS, closed
from partywall.runtimes.events import Delta, ToolCall
from partywall.runtimes.job import Chat
from partywall.runtimes.output_format import OutputFormat, Schema

_TAG = TAGGED.tags[0]
_MOST_PERMUTED = 4


def without_tools(chat: Chat) -> Chat:
    tools = [tool.described() for tool in chat.output_format.tools]
    messages = tool_calls.as_plain_chat(tool_calls.with_arguments_parsed(chat.messages), tools)
    wanted = chat.output_format
    schema = list_of_calls(wanted) if wanted.must_call else wanted.schema
    wanted = OutputFormat(schema=schema, pattern=wanted.pattern)
    return replace(chat, messages=messages, output_format=wanted)


def list_of_calls(output_format: OutputFormat) -> Schema:
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": tool.name},
                "arguments": {"$ref": f"#/$defs/tool{number}"},
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for number, tool in enumerate(output_format.tools)
    ]
    definitions = {
        f"tool{number}": _moved(_in_several_orders(tool.parameters), f"#/$defs/tool{number}")
        for number, tool in enumerate(output_format.tools)
    }
    count = {"minItems": 1, "maxItems": MOST_CALLS if output_format.parallel else 1}
    document = {"type": "array", "items": {"anyOf": calls}, **count, "$defs": definitions}
    return Schema(document, all(tool.parameters.strict for tool in output_format.tools))


def _in_several_orders(parameters: Schema) -> Json:
    """An engine's grammar has arguments in their schema's order, so an optional one can be lost."""
    document = closed(parameters)
    properties = document.get("properties")
    if parameters.strict or not isinstance(properties, dict) or '"$ref"' in json.dumps(document):
        return document
    required = items(document.get("required"))
    if len(properties) < 2 or all(name in required for name in properties):
        return document
    pairs = list(properties.items())
    orders = permutations(pairs) if len(pairs) <= _MOST_PERMUTED else (pairs, pairs[::-1])
    # xgrammar takes schemas that differ only in their order for one, so each is numbered.
    numbered = enumerate(map(dict, orders))
    return {"anyOf": [document | {"properties": one, "x-order": n} for n, one in numbered]}


def _moved(part: Any, root: str) -> Any:
    match part:
        case {"$ref": str(target), **rest} if target == "#" or target.startswith("#/"):
            return {**_moved(rest, root), "$ref": root + target[1:]}
        case dict():
            return {key: _moved(value, root) for key, value in part.items()}
        case list():
            return [_moved(value, root) for value in part]
    return part


def calls_in(text: str, output_format: OutputFormat) -> list[ToolCall]:
    """None of them, unless all are whole and name a tool."""
    pieces = re.split(r"</?tool_call>", text)
    try:
        made = (
            from_json(text)
            if output_format.must_call
            else [from_json(p) for p in pieces if p.strip()]
        )
    except ValueError:
        return []
    names = [tool.name for tool in output_format.tools]
    calls = []
    for number, call in enumerate(made if isinstance(made, list) else []):
        name = at(call, "name")
        arguments = at(call, "arguments")
        if name not in names or not isinstance(arguments, dict):
            return []
        calls.append(ToolCall(number, name, json.dumps(arguments, ensure_ascii=False)))
    return calls if output_format.parallel else calls[:1]


class DescribedCallReader:
    """Holds back one reply's text from where its calls begin, and reads them when it ends."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._output_format = output_format
        self._held = ""
        self._is_calling = output_format.must_call

    def read(self, delta: Delta) -> Delta:
        text = ""
        self._held += delta.text
        if not self._is_calling:
            text, tag, rest = split_at(self._held, [_TAG])
            self._held = tag + rest
            self._is_calling = bool(tag)
        if not delta.finish:
            return replace(delta, text=text)
        if not (calls := calls_in(self._held, self._output_format)):
            return replace(delta, text=text + self._held)
        cut = delta.finish == "length"
        return replace(delta, text=text, calls=calls, finish="length" if cut else "tool_calls")
