"""Takes a JSON schema apart into alternatives, each of one type.

A syntax that is not JSON spells each type in its own way, so its grammar and its reader need these.
"""

import re
from fractions import Fraction
from operator import ge, gt, le, lt
from typing import Any, NamedTuple
from urllib.parse import unquote

from partywall.json_values import Json, at, items
from partywall.runtimes.chat.json_rules import CONSTRAINTS, OF_AN_OBJECT

# In items looked at. A few references can stand for any number of alternatives.
_MOST_WORK = 2**14
_WORK_OF_A_STEP = 32
_LISTS = ("enum", "type", "anyOf", "oneOf")
_TYPES = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_BOUNDS = {"minimum": ge, "maximum": le, "exclusiveMinimum": gt, "exclusiveMaximum": lt}
_COMBINATIONS = ("$ref", "allOf", "anyOf", "oneOf")
# llguidance follows none of these: it refuses them in a strict schema, and passes over them.
_FOLLOWED = CONSTRAINTS - {"not", "if", "then", "else"}
_OF_AN_ARRAY = {"items", "prefixItems", "additionalItems", "minItems", "maxItems"}
_OF_MEMBERS = (OF_AN_OBJECT - {"type"}) | {"patternProperties", "minProperties", "maxProperties"}


class Members(NamedTuple):
    """Of an object."""

    listed: Json
    required: set[str]
    others: Any  # the schema of any other, or False


def constraints_of(schema: Any) -> Any:
    """Without its notes, such as a description."""
    if not isinstance(schema, dict):
        return {} if schema is True else schema
    return {name: value for name, value in schema.items() if name in _FOLLOWED}


def branches_of(schema: Any, document: Json) -> list[Json] | None:
    """An empty branch takes any value. None if the schema cannot be taken apart."""
    pending = [schema]
    branches: list[Json] = []
    work = 0
    while pending:
        work += _WORK_OF_A_STEP + sum(len(items(at(pending[-1], name))) for name in _LISTS)
        work += len(pending[-1]) if isinstance(pending[-1], dict) else 0
        if work > _MOST_WORK:
            return None
        if (one := constraints_of(pending.pop())) is False:
            continue
        if not isinstance(one, dict):
            return None
        if not one:
            return [{}]
        if keyword := next((name for name in _COMBINATIONS if name in one), None):
            parts = _parts_of(keyword, one.pop(keyword), document)
            pending += [_merged(one, constraints_of(part)) for part in reversed(parts)]
        else:
            types = items(one.get("type")) or ([one["type"]] if "type" in one else list(_TYPES))
            if not all(isinstance(name, str) and name in _TYPES for name in types):
                return None
            types = [name for name in types if name != "integer" or "number" not in types]
            branches += filter(None, (_narrowed(one, name) for name in types))
    return branches or None


def members_of(branch: Json) -> Members | None:
    """None if it says more of an object than which members it has."""
    listed = branch.get("properties", {})
    required = branch.get("required", [])
    others = branch.get("additionalProperties", True)
    is_usual = isinstance(listed, dict) and isinstance(required, list)
    if not (is_usual and branch.keys() <= OF_AN_OBJECT and all(type(k) is str for k in required)):
        return None
    listed = listed | {key: others for key in required if key not in listed}
    return Members(listed, set(required), others)


def arguments_of(document: Json) -> Members | None:
    objects = branches_of(document | {"type": "object"}, document) or []
    return members_of(objects[0]) if len(objects) == 1 else None


def admits(branch: Json, value: Any) -> bool:
    """Of a value that is a number, a boolean or null."""
    if type(value) not in _TYPES[branch["type"]] or value not in branch.get("enum", [value]):
        return False
    if type(value) not in _TYPES["number"]:
        return True
    limits = {name: one for name, one in branch.items() if type(one) in _TYPES["number"]}
    step = limits.get("multipleOf")
    is_multiple = not step or Fraction(str(value)) % Fraction(str(step)) == 0
    bounds = limits.keys() & _BOUNDS
    return is_multiple and all(_BOUNDS[name](value, limits[name]) for name in bounds)


def _parts_of(keyword: str, value: Any, document: Json) -> list[Any]:
    """The alternatives that it offers. One that is None cannot be followed."""
    if keyword == "$ref":
        return [_target_of(value, document)]
    parts = items(value)
    return [None] if not parts or (keyword == "allOf" and len(parts) > 1) else parts


def _target_of(reference: Any, document: Json) -> Any:
    start, *steps = unquote(str(reference)).split("/")
    target: Any = document if start == "#" else None
    for step in steps:
        if re.fullmatch("[0-9]{1,9}", step) and int(step) < len(items(target)):
            target = target[int(step)]
        else:
            target = at(target, step.replace("~1", "/").replace("~0", "~"))
    return target


def _merged(outer: Json, inner: Any) -> Any:
    if not isinstance(inner, dict):
        return inner
    # Keywords of one such group change each other's meaning.
    share_a_group = any(
        group & outer.keys() and group & inner.keys() for group in (_OF_MEMBERS, _OF_AN_ARRAY)
    )
    if share_a_group or any(outer[name] != inner[name] for name in outer.keys() & inner.keys()):
        return None
    return outer | inner


def _narrowed(schema: Json, kind: str) -> Json | None:
    branch = schema | {"type": kind}
    if "const" in branch:
        only = branch.pop("const")
        branch["enum"] = [only] if only in items(branch.get("enum", [only])) else []
    if "enum" not in branch:
        return branch
    values = [value for value in items(branch["enum"]) if type(value) in _TYPES[kind]]
    return branch | {"enum": values} if values else None
