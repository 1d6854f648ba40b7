"""JsonRules writes schemas as rules of Lark, and can let an object's members come in any order.

llguidance's own rule for an object has them in the schema's order. A model that writes `start`
before an optional `end`, which the schema lists first, would then lose `end` without a word. Here
each member sets a bit of a parametric rule, and so can come anywhere, but only once.
"""

import json
from typing import Any

from partywall.json_values import Json, at, items
from partywall.runtimes.output_format import Schema

# One way to space JSON: given a choice, a small model can write spaces until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_MEMBERS = 64  # the bits of a rule's parameter
_DEEPEST = 16
# Each value that refers to the definitions needs a copy of them.
_MOST_COPIED = 2**18
_DEFINITIONS = ("$defs", "definitions")
_OF_AN_OBJECT = {"type", "properties", "required", "additionalProperties"}
# Any other keyword is only a note, such as a description.
_CONSTRAINTS = _OF_AN_OBJECT | {
    *("$ref", "enum", "const", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("patternProperties", "minProperties", "maxProperties", "pattern", "format"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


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
        self._leaves: dict[str, str] = {}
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
        references = text.count('"$ref"')
        local = sum(text.count(f'"$ref": "#/{name}/') for name in _DEFINITIONS)
        can_take_apart = local == references and references * len(text) <= _MOST_COPIED
        if not (can_take_apart and order_is_open(schema)):
            return self.in_order(document, strict=schema.strict)
        return self._value(document, 0)

    def _value(self, schema: Any, depth: int) -> str:
        if not isinstance(schema, dict):
            return self._leaf({} if schema is True else {"anyOf": [schema]})
        schema = {name: value for name, value in schema.items() if name in _CONSTRAINTS}
        match schema:
            case _ if depth > _DEEPEST:
                pass
            case {"type": "object"} if _is_plain_object(schema):
                return self._object(schema, depth + 1)
            case {"type": "array", "items": dict(item), **rest} if rest in ({}, {"minItems": 1}):
                name = self._name("item")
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
            name = self._name("target")
            self._targets[target] = name
            self.rules.append(f"{name}: {self._value(schema, depth)}")
        return self._targets[target]

    def _leaf(self, schema: Json) -> str:
        needs = self._definitions if '"$ref"' in json.dumps(schema) else {}
        rule = self.in_order(schema | needs, strict=False)
        if rule not in self._leaves:
            self._leaves[rule] = self._name("leaf")
            self.rules.append(f"{self._leaves[rule]}: {rule}")
        return self._leaves[rule]

    def _object(self, schema: Json, depth: int) -> str:
        properties = schema["properties"]
        required = set(schema.get("required", []))
        keys = sorted(properties, key=lambda key: key not in required)
        spelt = [json.dumps(json.dumps(key, ensure_ascii=False)) for key in keys]
        name = self._name("object")
        members = [
            f'{spelt[bit]} ": " {self._value(properties[key], depth)} '
            f"{name}_rest::set_bit({bit}) %if bit_clear({bit})"
            for bit, key in enumerate(keys)
        ]
        has_room = f" %if not(is_ones([0:{len(keys)}]))"
        if (others := schema.get("additionalProperties", True)) is not False:
            other_key = r'/"[^"\\\x00-\x1f]*"/'
            self.rules.append(f"{name.upper()}_KEY: {other_key} & ~({' | '.join(spelt)})")
            members.append(f'{name.upper()}_KEY ": " {self._value(others, depth)} {name}_rest::_')
            has_room = ""
        is_whole = f" %if is_ones([0:{len(required)}])" if required else ""
        empty = "" if required else ' | "{" "}"'
        self.rules += [
            f'{name}: "{{" {name}_member::0x0{empty}',
            f"{name}_member::_ : {' | '.join(members)}",
            f'{name}_rest::_ : "}}"{is_whole} | ", " {name}_member::_{has_room}',
        ]
        return name

    def _name(self, kind: str) -> str:
        self._named += 1
        return f"{kind}_{self._named}"


def _is_plain_object(schema: Json) -> bool:
    properties = schema.get("properties")
    if not (isinstance(properties, dict) and 0 < len(properties) <= _MOST_MEMBERS):
        return False
    are_listed = all(
        type(key) is str and key in properties for key in items(schema.get("required"))
    )
    are_possible = all(isinstance(one, dict) or one is True for one in properties.values())
    is_usual = schema.keys() <= _OF_AN_OBJECT and isinstance(schema.get("required", []), list)
    return are_listed and are_possible and is_usual
