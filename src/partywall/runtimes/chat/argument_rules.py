"""Writes a tool's schema as rules of Lark, for a syntax of arguments that is not JSON.

A value whose schema cannot be taken apart is held to it as JSON, which the reader takes too.
"""

import json
import re
from typing import Any

from partywall.engine.schema_sandbox import TOO_HEAVY
from partywall.engine.structured_output import GrammarError
from partywall.json_values import Json
from partywall.runtimes.chat.argument_reader import BRACKETS, PYTHON_WORDS
from partywall.runtimes.chat.call_styles import QuotedSyntax, XmlSyntax
from partywall.runtimes.chat.json_rules import MOST_MEMBERS, JsonRules, Punctuation
from partywall.runtimes.chat.reply_style import Markers
from partywall.runtimes.chat.schema_branches import (
    Members,
    admits,
    arguments_of,
    branches_of,
    constraints_of,
    members_of,
)
from partywall.runtimes.chat.string_rules import ANY_TEXT, bounds_of, string_terminal
from partywall.runtimes.output_format import Schema

_DEEPEST = 32
_LONGEST = 2**22  # characters of rules, into which definitions are copied
_SCALARS = ("number", "boolean", "null")
_BARE_KEY = r'[^:,{}\[\]"< \n][^:,{}\[\]"<\n]*'
_XML_KEY = r"[^<>\n]+"
_quoted = json.dumps


def text_then(values: JsonRules, markers: Markers, body: str, ends: str) -> str:
    """Text that matches the terminal `body`, and then `ends`, which cannot be part of it."""
    leading, *rest = markers.split(ends)
    whole = f"{body} {_quoted(leading)}" if leading else body
    if rest:
        return f"{values.define('TEXT', whole)} {markers.in_lark(''.join(rest))}"
    if body != ANY_TEXT:
        whole = f"({body} & ~(BYTES {_quoted(ends)} BYTES)) {_quoted(ends)}"
    return values.define("text", whole, "[lazy]")


class _ArgumentRules:
    """For one tool. Each method gives an expression, and may raise GrammarError."""

    def __init__(self, values: JsonRules, markers: Markers, schema: Schema) -> None:
        self._values = values
        self._markers = markers
        self._schema = schema

    def _branches(self, part: Any) -> list[Json] | None:
        self._check_size()
        return branches_of(part, self._schema.document)

    def _as_json(self, part: Any) -> str:
        self._check_size()
        return self._values.define("json", self._values.part_of(self._schema, part))

    def _check_size(self) -> None:
        if self._values.size > _LONGEST:
            raise GrammarError(TOO_HEAVY)

    def _other_key(self, regex: str, members: Members) -> str:
        listed = " | ".join(map(_quoted, members.listed))
        return self._values.define("KEY", f"/{regex}/ & ~({listed})" if listed else f"/{regex}/")

    def _object(
        self, members: Members, listed: dict[str, str], other: str, marks: Punctuation
    ) -> str:
        rules = self._values
        is_in_order = self._schema.strict or not 0 < len(listed) <= MOST_MEMBERS
        arrange = rules.members_in_order if is_in_order else rules.members_in_any_order
        return arrange(listed, members.required, other, marks)


def _possible(members: Members) -> Json:
    return {
        k: one for k, one in members.listed.items() if one is not False or k in members.required
    }


class XmlRules(_ArgumentRules):
    def arguments(self, syntax: XmlSyntax) -> str:
        if (members := arguments_of(self._schema.document)) is None:
            raise GrammarError("this model's calls need an object that only lists its properties")
        if any(syntax.key_ends in key for key in members.listed):
            raise GrammarError(f"a property's name cannot hold {syntax.key_ends!r} on this model")
        lark = self._markers.in_lark

        def member(key: str, part: Any) -> str:
            value = self._value(part, syntax)
            texts = [lark(syntax.key_opens), key, lark(syntax.key_ends), value, lark(syntax.after)]
            return " ".join(texts)

        listed = {key: member(_quoted(key), part) for key, part in _possible(members).items()}
        other = ""
        if members.others is not False:
            other = member(self._other_key(_XML_KEY, members), members.others)
        return self._object(members, listed, other, Punctuation('""', "", '""'))

    def _value(self, part: Any, syntax: XmlSyntax) -> str:
        ends = syntax.value_ends
        ending = self._markers.in_lark(ends)
        if (branches := self._branches(part)) is None:
            return f"{self._as_json(part)} {ending}"
        if branches == [{}]:
            return text_then(self._values, self._markers, ANY_TEXT, ends)
        texts = [string_terminal(one) for one in branches if one["type"] == "string"]
        others = [one for one in branches if one["type"] != "string"]
        # A value that opens with such a bracket is read as JSON.
        for bracket in filter(None, (BRACKETS.get(one["type"]) for one in others)):
            texts = [f"({text} & ~({_quoted(bracket)} BYTES))" for text in texts]
        # Words go in the same terminal as strings, since the lexer never steps back.
        for python, word in PYTHON_WORDS.items() if ANY_TEXT not in texts else ():
            if any(admits(one, json.loads(word)) for one in others):
                texts += map(_quoted, [word, python] if syntax.has_python_words else [word])
        choices = [
            f"{self._as_json(one)} {ending}"
            for one in others
            if one["type"] not in ("boolean", "null")
        ]
        if texts:
            body = ANY_TEXT if ANY_TEXT in texts else f"({' | '.join(texts)})"
            choices.append(text_then(self._values, self._markers, body, ends))
        return f"({' | '.join(choices)})"


class QuotedRules(_ArgumentRules):
    def __init__(
        self, values: JsonRules, markers: Markers, schema: Schema, syntax: QuotedSyntax
    ) -> None:
        super().__init__(values, markers, schema)
        self._quote = syntax.quote
        self._named: dict[str, str] = {}

    def arguments(self) -> str:
        return self._value(self._schema.document, 0)

    def _value(self, part: Any, depth: int) -> str:
        known = json.dumps(constraints_of(part))
        if known not in self._named:
            # Named before it is written, since it may refer to itself.
            name = self._values.new_name("value")
            self._named[known] = name
            branches = self._branches(part) if depth < _DEEPEST else None
            if branches == [{}]:
                branches = [{"type": kind} for kind in ("string", *BRACKETS, *_SCALARS)]
            choices = [self._branch(one, depth + 1) for one in branches or []]
            self._values.rules.append(f"{name}: {' | '.join(choices) or self._as_json(part)}")
        return self._named[known]

    def _branch(self, branch: Json, depth: int) -> str:
        if branch["type"] == "string":
            text = text_then(self._values, self._markers, string_terminal(branch), self._quote)
            return f"{self._markers.in_lark(self._quote)} {text}"
        if branch["type"] == "array" and branch.keys() <= {"type", "items", "minItems", "maxItems"}:
            return self._array(branch, depth)
        if branch["type"] == "object" and (members := members_of(branch)):
            return self._members(members, depth)
        return self._as_json(branch)

    def _array(self, branch: Json, depth: int) -> str:
        least, most = bounds_of(branch, "minItems", "maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._value(branch.get("items", {}), depth)
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        rest = "" if most == 1 else f'("," {item}){more}'
        return f'"[" ({item} {rest}){"" if least else "?"} "]"'

    def _members(self, members: Members, depth: int) -> str:
        def spelt(key: str) -> str:
            return key if re.fullmatch(_BARE_KEY, key) else _quoted(key, ensure_ascii=False)

        listed = {
            key: f'{_quoted(spelt(key))} ":" {self._value(part, depth)}'
            for key, part in _possible(members).items()
        }
        other = ""
        if members.others is not False:
            key = self._other_key(_BARE_KEY, members)
            other = f'{key} ":" {self._value(members.others, depth)}'
        return self._object(members, listed, other, Punctuation('"{"', '","', '"}"'))
