"""Tool calls on an engine whose chat template has no place for tools, or that parses no calls.

The tools are described in the system message, as on the embedded runtime. A call that is required
is asked for as JSON under a schema. Calls are passed on whole, once the reply has ended.
"""

import json
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from partywall.audit.reading import at
from partywall.engine.text import split_at
from partywall.runtimes.chat import calling
from partywall.runtimes.chat.grammar import MOST_CALLS, closed
from partywall.runtimes.form import Form, Json, Schema
from partywall.runtimes.protocol import Chat, Delta, Event, ToolCall

_TAG = calling.TAGGED.opening.strip()


def without_tools(chat: Chat) -> Chat:
    tools = [tool.described() for tool in chat.form.tools]
    messages = calling.as_plain_chat(calling.with_arguments_parsed(chat.messages), tools)
    schema = Schema(_list_of_calls(chat.form)) if chat.form.must_call else chat.form.schema
    return Chat(messages, Form(schema=schema), chat.effort)


def _list_of_calls(form: Form) -> Json:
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
        for number, tool in enumerate(form.tools)
    ]
    definitions = {
        f"tool{number}": _moved(closed(tool.parameters), f"#/$defs/tool{number}")
        for number, tool in enumerate(form.tools)
    }
    count = {"minItems": 1, "maxItems": MOST_CALLS if form.parallel else 1}
    return {"type": "array", "items": {"anyOf": calls}, **count, "$defs": definitions}


def _moved(part: Any, root: str) -> Any:
    match part:
        case {"$ref": str(target), **rest} if target == "#" or target.startswith("#/"):
            return {**_moved(rest, root), "$ref": root + target[1:]}
        case dict():
            return {key: _moved(value, root) for key, value in part.items()}
        case list():
            return [_moved(value, root) for value in part]
    return part


def calls_in(text: str, form: Form) -> list[ToolCall]:
    """None of them, unless all are whole and name a tool."""
    pieces = re.split(r"</?tool_call>", text)
    try:
        made = from_json(text) if form.must_call else [from_json(p) for p in pieces if p.strip()]
    except ValueError:
        return []
    names, calls = [tool.name for tool in form.tools], []
    for number, call in enumerate(made if isinstance(made, list) else []):
        name, arguments = at(call, "name"), at(call, "arguments")
        if name not in names or not isinstance(arguments, dict):
            return []
        calls.append(ToolCall(number, name, json.dumps(arguments, ensure_ascii=False)))
    return calls if form.parallel else calls[:1]


async def with_calls_read(
    events: AsyncGenerator[Event, None], form: Form
) -> AsyncGenerator[Event, None]:
    held, is_calling = "", form.must_call
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Delta):
                text, held = "", held + event.text
                if not is_calling:
                    text, tag, rest = split_at(held, [_TAG])
                    held, is_calling = tag + rest, bool(tag)
                event = replace(event, text=text)
                if event.finish and (calls := calls_in(held, form)):
                    cut = event.finish == "length"
                    event = replace(event, calls=calls, finish="length" if cut else "tool_calls")
                elif event.finish:
                    event = replace(event, text=text + held)
            yield event
