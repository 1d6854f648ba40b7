"""Writes an output format as a grammar, in llguidance's dialect of Lark."""

import json

from partywall.errors import RequestError
from partywall.json_values import Json
from partywall.runtimes.chat.reply_reader import THOUGHT_ENDS, THOUGHT_OPENS, Thinking
from partywall.runtimes.chat.tool_calls import CallStyle
from partywall.runtimes.output_format import OutputFormat, Schema

MOST_CALLS = 32
INVALID_SCHEMA = "invalid_schema"

# One way to space JSON: given a choice, a small model can write spaces until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_quoted = json.dumps


def unenforceable(output_format: OutputFormat, reason: str) -> RequestError:
    param = "tools" if output_format.tools else output_format.param
    message = f"A schema in `{param}` cannot be enforced: {reason}."
    return RequestError(message, param=param, code=INVALID_SCHEMA)


def lark_for(output_format: OutputFormat, style: CallStyle, thinking: Thinking) -> str:
    rules = ["ANY: /(?s:.*)/"]
    choices = []
    if output_format.schema and not output_format.must_call:
        rules.append(f"value: {_json_rule(output_format.schema.document, output_format.schema)}")
        choices.append("value")
    if not output_format.tools:
        return _after_thought(rules, choices, thinking)

    tag = style.opening.rstrip()
    calls = [
        f"{_quoted(style.head(tool.name).removeprefix(tag))} arguments_{number}"
        for number, tool in enumerate(output_format.tools)
    ]
    rules.append(f"call: ({' | '.join(calls)}) {_quoted(style.ending)}")
    for number, tool in enumerate(output_format.tools):
        rules.append(f"arguments_{number}: {_json_rule(closed(tool.parameters), tool.parameters)}")
    another = _quoted(f"\n{tag}")
    more = f" ({another} call){{0,{MOST_CALLS - 1}}}" * (
        output_format.parallel and not style.is_bare
    )
    if output_format.must_call or output_format.schema:
        choices.append(f"{_quoted(tag) if tag else ''} call{more}")
        return _after_thought(rules, choices, thinking)
    # Free text takes in any thought too.
    if style.is_bare:
        rules += ['TEXT: ANY & ~/\\{"name": "(?s:.*)/', "start: TEXT | call"]
    else:
        rules += [f"preamble[lazy]: ANY {_quoted(tag)}", f"start: ANY | preamble call{more}"]
    return "\n".join(rules)


def _after_thought(rules: list[str], choices: list[str], thinking: Thinking) -> str:
    thought = {
        Thinking.NEVER: "",
        Thinking.MAYBE: f'({_quoted(THOUGHT_OPENS)} thought "\\n\\n")?',
        Thinking.BEGUN: 'thought "\\n\\n"',
    }[thinking]
    rules.append(f"thought[lazy]: ANY {_quoted(THOUGHT_ENDS)}")
    return "\n".join([*rules, f"start: {thought} ({' | '.join(choices)})"])


def closed(parameters: Schema) -> Json:
    """A function takes an object, and no argument that it does not list."""
    document = parameters.document
    required = document.get("required", [])
    known = document.get("properties", {})
    listed = isinstance(required, list) and isinstance(known, dict)
    listed = listed and all(str(name) in known for name in required)
    whole = document.keys().isdisjoint(["$ref", "allOf", "anyOf", "oneOf"])
    return {"type": "object", **({"additionalProperties": False} if listed and whole else {})} | (
        document
    )


def _json_rule(document: Json, schema: Schema) -> str:
    options = {**_SPACING, "lenient": not schema.strict, "coerce_one_of": not schema.strict}
    return f"%json {json.dumps(document | {'x-guidance': options})}"
