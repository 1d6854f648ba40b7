"""JsonRules writes schemas as rules of Lark, and can let an object's members come in any order.

llguidance's own rule for an object has them in the schema's order. A model that writes `start`
before an optional `end`, which the schema lists first, would then lose `end` without a word. Here
each member sets a bit of a parametric rule, and so can come anywhere, but only once.
"""

import json
from typing import Any, NamedTuple

from partywall.json_values import Json, at, items
from partywall.runtimes.output_format import Schema

# One way to space JSON: given a choice, a small model can write spaces until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MOST_MEMBERS = 64  # the bits of a rule's parameter
_DEEPEST = 16
# Each value that refers to the definitions needs a copy of them.
_MOST_COPIED = 2**18
_DEFINITIONS = ("$defs", "definitions")
OF_AN_OBJECT = {"type", "properties", "required", "additionalProperties"}
# Any other keyword is only a note, such as a description.
CONSTRAINTS = OF_AN_OBJECT | {
    *("$ref", "enum", "const", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("patternProperties", "minProperties", "maxProperties", "pattern", "format"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


class Punctuation(NamedTuple):
    """Of an object, as expressions."""

    opens: str
    between: str
    ends: str


def order_is_open(schema: Schema) -> bool:
    """A strict schema promises its own order, and a lone member has only one."""

    def has_several(part: Any) -> bool:
        inner = part.values() if isinstance(part, dict) else items(part)
        members = at(part, "properties")
        return (isinstance(members, dict) and len(members) > 1) or any(map(has_several, inner))

    return not schema.strict and has_several(schema.document)


class JsonRules:
    """For one grammar. Each method gives an expression, and may add to `rules`."""

    def __init__(self) -> None:
        self.rules: list[str] = []
        self.size = 0  # of the text that has been handled, in characters
        self._defined: dict[tuple[str, str], str] = {}
        self._named = 0
        self._definitions: Json = {}
        self._targets: dict[str, str] = {}

    @staticmethod
    def in_order(document: Json, *, strict: bool) -> str:
        options = {**_SPACING, "lenient": not strict, "coerce_one_of": not strict}
        return f"%json {json.dumps(document | {'x-guidance': options})}"

    def in_any_order(self, schema: Schema) -> str:
        document = schema.document
        self._definitions = {name: document[name] for name in _DEFINITIONS if name in document}
        self._targets = {}
        text = json.dumps(document)
        copied = text.count('"$ref"') * len(text)
        can_take_apart = _refers_only_to_definitions(text) and copied <= _MOST_COPIED
        if not (can_take_apart and order_is_open(schema)):
            return self.in_order(document, strict=schema.strict)
        return self._value(document, 0)

    def part_of(self, schema: Schema, part: Any) -> str:
        """With whatever it refers to in the whole."""
        whole = schema.document
        part = part if isinstance(part, dict) else {"anyOf": [part]}
        if '"$ref"' in json.dumps(part):
            self.size += len(text := json.dumps(whole))
            if _refers_only_to_definitions(text):
                part = part | {name: whole[name] for name in _DEFINITIONS if name in whole}
            else:
                text = json.dumps(part | {"$defs": {"whole": whole}})
                part = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/whole'))
        return self.in_any_order(Schema(part, schema.strict))

    def _value(self, schema: Any, depth: int) -> str:
        if not isinstance(schema, dict):
            return self._leaf({} if schema is True else {"anyOf": [schema]})
        schema = {name: value for name, value in schema.items() if name in CONSTRAINTS}
        match schema:
            case _ if depth > _DEEPEST:
                pass
            case {"type": "object"} if _is_plain_object(schema):
                return self._object(schema, depth + 1)
            case {"type": "array", "items": dict(item), **rest} if rest in ({}, {"minItems": 1}):
                name = self.new_name("item")
                self.rules.append(f"{name}: {self._value(item, depth + 1)}")
                return f'"[" ({name} (", " {name})*){"" if rest else "?"} "]"'
            case {"anyOf": [one, {"type": "null"}]} if len(schema) == 1 and at(one, "$ref"):
                return f'({self._value(one, depth + 1)} | "null")'
            case {"$ref": str(target)} if len(schema) == 1:
                found = at(self._definitions, *target.split("/")[1:])
                if at(found, "type") == "object":
                    return self._target(target, found, depth + 1)
        return self._leaf(schema)

    def _target(self, target: str, schema: Json, depth: int) -> str:
        if target not in self._targets:
            name = self.new_name("target")
            self._targets[target] = name
            self.rules.append(f"{name}: {self._value(schema, depth)}")
        return self._targets[target]

    def _leaf(self, schema: Json) -> str:
        needs = self._definitions if '"$ref"' in json.dumps(schema) else {}
        return self.define("json", self.in_order(schema | needs, strict=False))

    def _object(self, schema: Json, depth: int) -> str:
        properties = schema["properties"]
        spelt = {key: json.dumps(json.dumps(key, ensure_ascii=False)) for key in properties}
        listed = {
            key: f'{spelt[key]} ": " {self._value(one, depth)}' for key, one in properties.items()
        }
        other = ""
        if (others := schema.get("additionalProperties", True)) is not False:
            any_key = r'/"[^"\\\x00-\x1f]*"/'
            other_key = self.define("KEY", f"{any_key} & ~({' | '.join(spelt.values())})")
            other = f'{other_key} ": " {self._value(others, depth)}'
        required = set(schema.get("required", []))
        return self.members_in_any_order(listed, required, other, Punctuation('"{"', '", "', '"}"'))

    def members_in_any_order(
        self, listed: dict[str, str], required: set[str], other: str, marks: Punctuation
    ) -> str:
        """`listed` has an expression for each key. `other` has one for any other, or is empty."""
        keys = sorted(listed, key=lambda key: key not in required)
        name = self.new_name("object")
        members = [
            f"{listed[key]} {name}_rest::set_bit({bit}) %if bit_clear({bit})"
            for bit, key in enumerate(keys)
        ]
        members += [f"{other} {name}_rest::_"] if other else []
        has_room = "" if other else f" %if not(is_ones([0:{len(keys)}]))"
        is_whole = f" %if is_ones([0:{len(required)}])" if required else ""
        empty = "" if required else f" | {marks.opens} {marks.ends}"
        self.rules += [
            f"{name}: {marks.opens} {name}_member::0x0{empty}",
            f"{name}_member::_ : {' | '.join(members)}",
            f"{name}_rest::_ : {marks.ends}{is_whole} | {marks.between} {name}_member::_{has_room}",
        ]
        return name

    def members_in_order(
        self, listed: dict[str, str], required: set[str], other: str, marks: Punctuation
    ) -> str:
        members = [(member, key in required) for key, member in listed.items()]
        members += [(f"{other} ({marks.between} {other})*", False)] if other else []
        if not members:
            return f"{marks.opens} {marks.ends}"
        some = self._some_of(members, marks.between)
        return f"{marks.opens} {some}{'' if required else '?'} {marks.ends}"

    def _some_of(self, members: list[tuple[str, bool]], between: str) -> str:
        """At least one, and all that are required. By halves, to keep the rules shallow."""
        if len(members) == 1:
            return self.define("member", members[0][0])
        halves = members[: len(members) // 2], members[len(members) // 2 :]
        left, right = (self._some_of(half, between) for half in halves)
        needs_left, needs_right = (any(is_required for _, is_required in half) for half in halves)
        both = f"{left} ({between} {right}){'' if needs_right else '?'}"
        return self.define("members", both if needs_left else f"{both} | {right}")

    def define(self, kind: str, expression: str, options: str = "") -> str:
        """The name of a rule for it, or of a terminal if `kind` is in capitals."""
        self.size += len(expression)
        if (kind, expression) not in self._defined:
            name = self.new_name(kind)
            self._defined[kind, expression] = name
            self.rules.append(f"{name}{options}: {expression}")
        return self._defined[kind, expression]

    def new_name(self, kind: str) -> str:
        self._named += 1
        return f"{kind}_{self._named}"


def _refers_only_to_definitions(text: str) -> bool:
    return text.count('"$ref"') == sum(text.count(f'"$ref": "#/{one}/') for one in _DEFINITIONS)


def _is_plain_object(schema: Json) -> bool:
    properties = schema.get("properties")
    if not (isinstance(properties, dict) and 0 < len(properties) <= MOST_MEMBERS):
        return False
    are_listed = all(
        type(key) is str and key in properties for key in items(schema.get("required"))
    )
    are_possible = all(isinstance(one, dict) or one is True for one in properties.values())
    is_usual = schema.keys() <= OF_AN_OBJECT and isinstance(schema.get("required", []), list)
    return are_listed and are_possible and is_usual
