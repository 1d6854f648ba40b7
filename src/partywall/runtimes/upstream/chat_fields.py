"""The fields of a chat that an engine's template reads, both to count it and to complete it."""

import json
from contextlib import suppress
from dataclasses import replace

from pydantic_core import from_json

from partywall.engine.chat_template import variables_for
from partywall.json_values import Json
from partywall.runtimes.chat.string_rules import without_anchors
from partywall.runtimes.job import Chat
from partywall.runtimes.output_format import OutputFormat, Schema, Tool

# llama.cpp reads only the first, and vLLM's /tokenize only the second.
_REASONING_FIELDS = ("reasoning_content", "reasoning")
_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", *_REASONING_FIELDS)


def marked(chat: Chat, mark: Json) -> Chat:
    return replace(chat, output_format=marked_format(chat.output_format, mark))


def marked_format(wanted: OutputFormat, mark: Json) -> OutputFormat:
    """The model may read the mark, so it is put only in the schemas that will be compiled."""

    def with_mark(schema: Schema) -> Schema:
        return replace(schema, document=schema.document | mark)

    tools = tuple(
        replace(tool, parameters=with_mark(tool.parameters))
        if tool.parameters.strict or wanted.must_call
        else tool
        for tool in wanted.tools
    )
    schema = wanted.schema and with_mark(wanted.schema)
    pattern = wanted.pattern
    if pattern and (word := mark.get("$comment")):
        is_regex = pattern.kind == "regex"
        source = (
            f"({without_anchors(pattern.source)})({word}){{0}}"
            if is_regex
            else f"{pattern.source}\n# {word}\n"
        )
        pattern = replace(pattern, source=source)
    return replace(wanted, tools=tools, schema=schema, pattern=pattern)


def chat_fields(chat: Chat) -> Json:
    """All that an engine's template may be given."""
    messages = [
        {name: message[name] for name in _MESSAGE_FIELDS if name in message}
        for message in chat.template_messages()
    ]
    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = list(map(_with_an_object, message["tool_calls"]))
    fields = {
        "messages": messages,
        "tools": tool_fields(chat.output_format),
        "reasoning_effort": chat.effort,
        "chat_template_kwargs": _template_kwargs(chat),
    }
    given = {name: value for name, value in fields.items() if value}
    return given | output_format_fields(chat.output_format)


def _with_an_object(call: Json) -> Json:
    """Engines refuse any other arguments, even those that their own replies left unfinished."""
    text = call["function"]["arguments"]
    with suppress(ValueError):
        if isinstance(from_json(text, cache_strings=False), dict):
            return call
    arguments = json.dumps({"input": text} if text.strip() else {}, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def tool_fields(output_format: OutputFormat) -> list[Json]:
    return list(map(_tool_field, output_format.tools))


def _template_kwargs(chat: Chat) -> Json:
    """The effort is repeated here, since vLLM's /tokenize and older llama.cpp read nothing else."""
    if chat.effort == "none":  # some templates refuse that word, and each engine knows which
        return {"enable_thinking": False, **chat.template_options}
    return variables_for(chat.effort, chat.template_options)


def _tool_field(tool: Tool) -> Json:
    # Without a description, each engine would show the template a blank of its own.
    function: Json = {"name": tool.name, "description": tool.description or ""}
    function["parameters"] = tool.parameters.document
    if tool.parameters.strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def output_format_fields(output_format: OutputFormat) -> Json:
    fields: Json = {}
    if output_format.tools:
        choice = "required" if output_format.must_call else "auto"
        fields |= {"tool_choice": choice, "parallel_tool_calls": output_format.parallel}
    if (schema := output_format.schema) and not output_format.must_call:
        described = {"name": "reply", "schema": schema.document, "strict": schema.strict}
        fields["response_format"] = {"type": "json_schema", "json_schema": described}
    return fields
