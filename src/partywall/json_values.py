"""Looks into JSON that came from outside. Any shape may arrive, so none of these ever raises."""

from typing import Any

Json = dict[str, Any]


def at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**40 else None
