"""Writes an output format as a grammar, in llguidance's dialect of Lark."""

import json

from partywall.errors import RequestError, first_line
from partywall.json_values import Json
from partywall.runtimes.chat.json_rules import JsonRules
from partywall.runtimes.chat.reply_reader import THOUGHT_ENDS, THOUGHT_OPENS, Thinking
from partywall.runtimes.chat.tool_calls import CallStyle
from partywall.runtimes.output_format import OutputFormat, Pattern, Schema

MOST_CALLS = 32
INVALID_SCHEMA = "invalid_schema"

# Nothing has taught a model that writes bare JSON what goes between two calls.
_BETWEEN_BARE_CALLS = r"/[;,][ \n]?|\n\n?| /?"
_quoted = json.dumps


def unenforceable(output_format: OutputFormat, reason: str) -> RequestError:
    param = "tools" if output_format.tools else output_format.param
    what = "The pattern" if output_format.pattern else "A schema"
    message = f"{what} in `{param}` cannot be enforced: {reason}."
    return RequestError(message, param=param, code=INVALID_SCHEMA)


def lark_for(
    output_format: OutputFormat, style: CallStyle, thinking: Thinking, *, any_order: bool = False
) -> str:
    """Raises RequestError for a grammar that cannot be read."""
    values = JsonRules()
    rules = values.rules
    rules.append("ANY: /(?s:.*)/")
    choices = []
    if output_format.pattern:
        rules.append(f"value: {_pattern_rule(output_format.pattern, output_format)}")
        choices.append("value")
    if (schema := output_format.schema) and not output_format.must_call:
        rules.append(f"value: {values.in_order(schema.document, strict=schema.strict)}")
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
        arguments = Schema(closed(tool.parameters), tool.parameters.strict)
        if any_order:
            rule = values.in_any_order(arguments)
        else:
            rule = values.in_order(arguments.document, strict=arguments.strict)
        rules.append(f"arguments_{number}: {rule}")
    another = _BETWEEN_BARE_CALLS if style.is_bare else _quoted(f"\n{tag}")
    more = f" ({another} call){{0,{MOST_CALLS - 1}}}" * output_format.parallel
    if output_format.must_call or output_format.schema:
        choices.append(f"{_quoted(tag) if tag else ''} call{more}")
        return _after_thought(rules, choices, thinking)
    # Free text takes in any thought too.
    if style.is_bare:
        rules += ['TEXT: ANY & ~/\\{"name": "(?s:.*)/', f"start: TEXT | call{more}"]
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


def _pattern_rule(pattern: Pattern, output_format: OutputFormat) -> str:
    # Imported late: many servers never meet a grammar.
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    if pattern.kind == "regex":
        return f"/{regex_to_lark(without_anchors(pattern.source), '')}/"
    try:
        return f"%lark {{\n{any_to_lark(pattern.source)}\n}}"
    except Exception as error:  # its parser raises nothing narrower
        raise unenforceable(output_format, first_line(error)[:300]) from None


def without_anchors(regex: str) -> str:
    """The whole reply must match anyway, and compilers refuse them inside a larger grammar."""
    backslashes = len(regex[:-1]) - len(regex[:-1].rstrip("\\"))
    return (regex if backslashes % 2 else regex.removesuffix("$")).removeprefix("^")
