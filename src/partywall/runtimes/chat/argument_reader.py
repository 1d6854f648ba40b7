"""ArgumentReader streams one call's arguments as JSON, in whichever syntax they are written."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json

from partywall.json_values import Json
from partywall.runtimes.chat.call_styles import TAGGED, QuotedSyntax, XmlSyntax
from partywall.runtimes.chat.reply_cursor import Emit, Reading, ReplyCursor
from partywall.runtimes.chat.reply_style import ReplyStyle
from partywall.runtimes.chat.schema_branches import admits, arguments_of, branches_of
from partywall.runtimes.output_format import Schema

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
BRACKETS = {"object": "{", "array": "["}

# Any beginning of a number, a boolean or null matches.
_MAY_BE_A_SCALAR = re.compile(r"[-+.0-9eE]{0,400}|[a-zA-Z]{0,5}")
_NOT_JSON = object()


class ArgumentReader:
    def __init__(self, cursor: ReplyCursor, style: ReplyStyle, emit: Emit) -> None:
        self._cursor = cursor
        self._calls = style.calls
        self._as_read = style.markers.as_read
        self._emit = emit

    def read(self, parameters: Schema) -> Reading[None]:
        """Up to the end of the call."""
        ending = self._as_read(self._calls.endings[0])
        match self._calls.arguments:
            case XmlSyntax() as syntax:
                yield from self._read_xml(syntax, parameters.document, ending)
                return
            case QuotedSyntax(quote):
                yield from self._read_quoted(self._as_read(quote))
            case _ if self._calls == TAGGED:
                # JSON has no raw newline, so this ending cannot be part of the arguments.
                yield from self._cursor.until([ending], self._emit)
                return
            case _:
                yield from self._read_json()
        if ending:
            yield from self._cursor.until([ending])

    def _emit_escaped(self, text: str) -> None:
        self._emit(json.dumps(text, ensure_ascii=False)[1:-1])

    def _read_json(self) -> Reading[None]:
        """An object ends at its own brace, and any other value before the call's."""
        is_an_object = (yield from self._cursor.peek()) == "{"
        depth = 0
        while True:
            brace = yield from self._copy_json_until(["{", "}"])
            depth += 1 if brace == "{" else -1
            if depth < 0:
                self._cursor.put_back(brace)
                return
            self._emit(brace)
            if is_an_object and not depth:
                return

    def _copy_json_until(self, markers: list[str]) -> Reading[str]:
        """One that is inside a string does not count."""
        cursor = self._cursor
        while (marker := (yield from cursor.until(['"', *markers], self._emit))) == '"':
            self._emit('"')
            while (yield from cursor.until(['"', "\\"], self._emit)) == "\\":
                self._emit("\\")
                self._emit((yield from cursor.take()))
            self._emit('"')
        return marker

    def _read_string(self, ends: str) -> Reading[None]:
        self._emit('"')
        yield from self._cursor.until([ends], self._emit_escaped)
        self._emit('"')

    def _read_quoted(self, quote: str) -> Reading[None]:
        """Parts of it may be plain JSON, where the grammar had no other way to hold them."""
        cursor = self._cursor
        brackets: list[str] = []
        while True:
            mark = yield from self._copy_json_until([quote, *"{}[],: "])
            if mark == quote:
                yield from self._read_string(quote)
                continue
            self._emit({",": ", ", ":": ": ", " ": ""}.get(mark, mark))
            if mark in "{[":
                brackets.append(mark)
            elif mark in "}]":
                del brackets[-1:]
            if not brackets:
                return
            if mark in "{," and brackets[-1] == "{" and (yield from cursor.peek()) not in '}" ':
                yield from self._read_string(":")
                self._emit(": ")

    def _read_xml(self, syntax: XmlSyntax, document: Json, ending: str) -> Reading[None]:
        cursor = self._cursor
        members = arguments_of(document)
        assert members is not None  # or its grammar would not have compiled
        separator = ""
        self._emit("{")
        while (yield from cursor.until([self._as_read(syntax.key_opens), ending])) != ending:
            pieces: list[str] = []
            yield from cursor.until([self._as_read(syntax.key_ends)], pieces.append)
            key = "".join(pieces)
            self._emit(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            branches = branches_of(members.listed.get(key, members.others), document)
            yield from self._read_value(syntax, branches or [])
            separator = ", "
        self._emit("}")

    def _read_value(self, syntax: XmlSyntax, branches: list[Json]) -> Reading[None]:
        """It is a string only if its schema takes one, and takes it as nothing else."""
        cursor = self._cursor
        ends = self._as_read(syntax.value_ends)
        words = PYTHON_WORDS if syntax.has_python_words else {}
        types = {branch.get("type") for branch in branches}
        first = yield from cursor.peek()
        if types == {"string"}:
            yield from self._read_string(ends)
        elif branches == [{}]:
            is_nested = first in BRACKETS.values()
            yield from self._read_either(ends, words, lambda _: True, is_nested=is_nested)
        elif "string" in types and first not in map(BRACKETS.get, map(str, types)):
            yield from self._read_either(
                ends, words, lambda value: any(admits(one, value) for one in branches)
            )
        else:
            self._emit(words.get((yield from cursor.opening(words)), ""))
            yield from self._copy_json_until([ends])

    def _read_either(
        self,
        ends: str,
        words: dict[str, str],
        is_taken: Callable[[Any], bool],
        *,
        is_nested: bool = False,
    ) -> Reading[None]:
        """Holds the text back for as long as it may be something other than a string."""
        held: list[str] = []
        is_a_string = False

        def hold(text: str) -> None:
            nonlocal is_a_string
            if is_a_string:
                self._emit_escaped(text)
                return
            held.append(text)
            if not (is_nested or _MAY_BE_A_SCALAR.fullmatch("".join(held))):
                is_a_string = True
                self._emit('"')
                self._emit_escaped("".join(held))

        yield from self._cursor.until([ends], hold)
        if is_a_string:
            self._emit('"')
            return
        text = "".join(held)
        as_json = words.get(text, text)
        value = _parsed(as_json)
        is_other = value is not _NOT_JSON and is_taken(value)
        self._emit(as_json if is_other else json.dumps(text, ensure_ascii=False))


def _parsed(text: str) -> Any:
    try:
        value = from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError:
        return _NOT_JSON
    return _NOT_JSON if isinstance(value, float) and math.isinf(value) else value
