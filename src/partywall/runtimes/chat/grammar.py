"""Writes an output format as a grammar, in llguidance's dialect of Lark."""

from collections.abc import Iterable

from partywall.engine.structured_output import GrammarError
from partywall.errors import RequestError, first_line
from partywall.json_values import Json, items
from partywall.runtimes.chat.argument_rules import QuotedRules, XmlRules, text_then
from partywall.runtimes.chat.call_styles import (
    BARE,
    ID,
    ID_PATTERN,
    NAME,
    TAGGED,
    QuotedSyntax,
    XmlSyntax,
)
from partywall.runtimes.chat.json_rules import JsonRules
from partywall.runtimes.chat.reply_style import ReplyStyle
from partywall.runtimes.chat.string_rules import (
    ANY_TEXT,
    TERMINALS,
    regex_terminal,
    without_anchors,
)
from partywall.runtimes.chat.thought_styles import Thinking
from partywall.runtimes.output_format import OutputFormat, Pattern, Schema

MOST_CALLS = 32
INVALID_SCHEMA = "invalid_schema"

# Nothing has taught a model that writes bare JSON what goes between two calls.
_BETWEEN_BARE_CALLS = r"/[;,][ \n]?|\n\n?| /?"


def unenforceable(output_format: OutputFormat, reason: str) -> RequestError:
    param = "tools" if output_format.tools else output_format.param
    what = "The pattern" if output_format.pattern else "A schema"
    message = f"{what} in `{param}` cannot be enforced: {reason}."
    return RequestError(message, param=param, code=INVALID_SCHEMA)


def lark_for(
    output_format: OutputFormat, style: ReplyStyle, thinking: Thinking, *, any_order: bool = False
) -> str:
    """Raises RequestError for a grammar that cannot be read.

    Raises GrammarError for a schema that a style whose arguments are not JSON cannot spell.
    """
    values = JsonRules()
    rules = values.rules
    rules += TERMINALS
    choices = []
    if output_format.pattern:
        rules.append(f"value: {_pattern_rule(output_format.pattern, output_format)}")
        choices.append("value")
    if (schema := output_format.schema) and not output_format.must_call:
        rules.append(f"value: {values.in_order(schema.document, strict=schema.strict)}")
        choices.append("value")
    if output_format.tools:
        calls = _calls(values, output_format, style, any_order=any_order)
        if not (output_format.must_call or output_format.schema):
            start = _text_or_calls(values, style, thinking, calls)
            return "\n".join([*rules, f"start: {start}"])
        choices.append(f"{_one_of(map(style.markers.in_lark, style.calls.tags))} {calls}")
    start = f"{_thought(values, style, thinking)} ({' | '.join(choices)})"
    return "\n".join([*rules, f"start: {start}"])


def _one_of(choices: Iterable[str]) -> str:
    some = list(filter(None, choices))
    return f"({' | '.join(some)})" if some else ""


def _thought(values: JsonRules, style: ReplyStyle, thinking: Thinking) -> str:
    if thinking is Thinking.NEVER:
        return ""
    thoughts = style.thoughts
    lark = style.markers.in_lark
    text = text_then(values, style.markers, ANY_TEXT, thoughts.ends)
    rest = f"{text} {lark(thoughts.gap + thoughts.answer_opens)}"
    return rest if thinking is Thinking.BEGUN else f"({lark(thoughts.opens)} {rest})?"


def _text_or_calls(values: JsonRules, style: ReplyStyle, thinking: Thinking, calls: str) -> str:
    """Free text takes in any thought too, but for the special tokens around it."""
    markers = style.markers
    opens, ends = (
        " ".join(map(markers.in_lark, markers.split(text)[1::2]))
        for text in (style.thoughts.opens, style.thoughts.ends)
    )
    thought = f"(ANY {ends})? " if ends and thinking is not Thinking.NEVER else ""
    if opens and thinking is Thinking.MAYBE:
        thought = f"({opens} {thought})? "
    if style.calls.is_bare:
        values.rules.append('TEXT: ANY & ~/\\{"name": "(?s:.*)/')
        return f"{thought}(TEXT | {calls})"
    preamble = _one_of(text_then(values, markers, ANY_TEXT, tag) for tag in style.calls.tags)
    return f"{thought}(ANY | {preamble} {calls})"


def _calls(values: JsonRules, wanted: OutputFormat, style: ReplyStyle, *, any_order: bool) -> str:
    """All that follows the tag."""
    calls = style.calls
    lark = style.markers.in_lark

    def spelt(texts: Iterable[str]) -> str:
        return _one_of(f" /{ID_PATTERN}/ ".join(map(lark, text.split(ID))) for text in texts)

    choices = []
    for number, tool in enumerate(wanted.tools):
        rule = _arguments(values, tool.parameters, style, any_order=any_order)
        values.rules.append(f"arguments_{number}: {rule}")
        heads = spelt(head.replace(NAME, tool.name) for head in calls.heads)
        choices.append(f"{heads} arguments_{number}")
    values.rules.append(f"call: {_one_of(choices)} {spelt(calls.endings)}")
    between = _BETWEEN_BARE_CALLS if calls.is_bare else lark(calls.between)
    more = f" ({between} call){{0,{MOST_CALLS - 1}}}" * wanted.parallel
    return f"{spelt(calls.openings)} call{more} {lark(calls.closing)}"


def _arguments(values: JsonRules, parameters: Schema, style: ReplyStyle, *, any_order: bool) -> str:
    schema = Schema(closed(parameters), parameters.strict)
    if style.calls not in (TAGGED, BARE):  # whose readers find the end of any value
        stated = schema.document["type"]
        if "object" not in [stated, *items(stated)]:
            raise GrammarError("a tool's parameters must be of the type `object`")
        schema.document["type"] = "object"
    match style.calls.arguments:
        case XmlSyntax() as syntax:
            return XmlRules(values, style.markers, schema).arguments(syntax)
        case QuotedSyntax() as syntax:
            return QuotedRules(values, style.markers, schema, syntax).arguments()
    if any_order:
        return values.in_any_order(schema)
    return values.in_order(schema.document, strict=schema.strict)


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
    from llguidance.gbnf_to_lark import any_to_lark

    if pattern.kind == "regex":
        return regex_terminal(without_anchors(pattern.source))
    try:
        return f"%lark {{\n{any_to_lark(pattern.source)}\n}}"
    except Exception as error:  # its parser raises nothing narrower
        raise unenforceable(output_format, first_line(error)[:300]) from None
