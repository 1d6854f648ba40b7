"""Loosens schemas that are not strict, a step at a time, until a grammar compiler takes them.

1. The keywords that no compiler can follow go: look-arounds, and bounds past a double's integers.
2. Only the structure stays: types, properties, items, alternatives and enumerations.
3. Only the names at the top stay.

Descriptions always stay, since an upstream engine shows its model the schema that it compiles.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from partywall.json_values import Json, at, items
from partywall.runtimes.output_format import OutputFormat, Schema

LOOSEST = 3

_MAPS_OF_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_COUNTS = {"maxLength", "maxItems", "maxProperties"}
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9kbB]")
_SMALLEST = 1e-9
_LARGEST = 1e15
_LARGEST_COUNT = 10_000
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
# With the kind of value that each must have.
_STRUCTURE: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(["properties", "$defs", "definitions", "items"], dict),
    **dict.fromkeys(["required", "enum", "anyOf"], list),
    **dict.fromkeys(["$ref", "description"], str),
    "additionalProperties": (bool, dict),
    "const": object,
}


def loosest_for(wanted: OutputFormat) -> int:
    return LOOSEST if wanted.loose_params() else 0


def loosened(wanted: OutputFormat, looseness: int) -> OutputFormat:
    def loosen(schema: Schema) -> Schema:
        if schema.strict:
            return schema
        if looseness == LOOSEST:
            return Schema(_outline(schema.document))
        return Schema(_each(schema.document, _followable if looseness == 1 else _structure))

    if not looseness:
        return wanted
    tools = tuple(replace(tool, parameters=loosen(tool.parameters)) for tool in wanted.tools)
    return replace(wanted, tools=tools, schema=wanted.schema and loosen(wanted.schema))


def _each(schema: Any, change: Callable[[Json], Json]) -> Any:
    """Changes a schema and all those inside it, but no value that only looks like one."""
    if isinstance(schema, list):
        return [_each(one, change) for one in schema]
    if not isinstance(schema, dict):
        return schema
    changed = change(schema)
    for name, value in changed.items():
        if name in _SCHEMAS:
            changed[name] = _each(value, change)
        elif name in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            changed[name] = {key: _each(one, change) for key, one in value.items()}
    return changed


def _followable(schema: Json) -> Json:
    return {name: value for name, value in schema.items() if _can_follow(name, value)}


def _can_follow(name: str, value: Any) -> bool:
    if name == "pattern":
        return not _NOT_REGULAR.search(str(value))
    if name in _BOUNDS:  # in early drafts, the exclusive ones are booleans
        return type(value) in (int, float) and (not value or _SMALLEST < abs(value) < _LARGEST)
    if name in _COUNTS:
        return type(value) is int and value <= _LARGEST_COUNT
    # In early drafts `required` is a boolean too, and PHP writes empty `properties` as a list.
    return name != "not" and isinstance(
        value, {"required": list, "properties": dict}.get(name, object)
    )


def _structure(schema: Json) -> Json:
    if len(parts := items(schema.get("allOf"))) == 1 and isinstance(parts[0], dict):
        schema = parts[0] | schema
    schema = {"anyOf": schema.get("oneOf")} | schema
    kept = {k: v for k, v in schema.items() if isinstance(v, _STRUCTURE.get(k, ()))}
    if "patternProperties" in schema:  # they are among the additional ones now
        kept.pop("additionalProperties", None)
    return _type_of(schema) | kept


def _outline(schema: Json) -> Json:
    outline = _type_of(schema)
    if isinstance(properties := schema.get("properties"), dict):
        told = {name: at(one, "description") for name, one in properties.items()}
        outline["properties"] = {
            name: {"description": text} if isinstance(text, str) else {}
            for name, text in told.items()
        }
        required = items(schema.get("required"))
        outline["required"] = [name for name in properties if name in required]
    return outline


def _type_of(schema: Json) -> Json:
    stated = schema.get("type")
    is_known = stated and all(one in _TYPES for one in items(stated) or [stated])
    return {"type": stated} if is_known else {}
