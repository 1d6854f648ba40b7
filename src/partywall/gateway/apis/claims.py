"""What a saved response says, in a form that ids, times and the cutting into chunks do not change.

A response may have been tampered with in any way, so nothing here assumes a shape.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

_ADDED_BY_THE_SDK = {"parsed", "parsed_arguments"}
# No replay could say what these were.
_NOT_CLAIMS = {"id", "item_id", "call_id", "created", "created_at", "cached_tokens", "receipt"}
_NOT_CLAIMS |= {"obfuscation", "p", *_ADDED_BY_THE_SDK}


@dataclass
class ResponseClaims:
    said: dict[str, list[Any]] = field(default_factory=dict)  # by the place of each thing said
    fields: dict[str, set[object]] = field(default_factory=dict)  # all else, with each value seen

    def add(self, place: object, piece: Any) -> None:
        """For what a stream sends in pieces."""
        if piece:
            more = piece if isinstance(piece, str | list) else [piece]
            self.said.setdefault(repr(place), []).extend(more)

    def add_fields(self, value: Any, but: Collection[str], place: str = "") -> None:
        """`but` names those that were given to `add`. A null, or a detail of 0, is no field."""
        if isinstance(value, dict):
            for key, inner in value.items():
                name = str(key).removesuffix("_")  # as the SDK spells `schema`
                if name not in but and name not in _NOT_CLAIMS:
                    self.add_fields(inner, but, f"{place}.{name}" if place else name)
        elif isinstance(value, list):
            for index, inner in enumerate(value):
                self.add_fields(inner, but, f"{place}[{index}]")
        elif value not in (None, "") and not (value == 0 and "_details." in place):
            self.fields.setdefault(place, set()).add(value)


def as_before_an_sdk(value: Any, added: Collection[str], place: str = "") -> Any:
    """Without what an SDK adds or renames, nor the fields at the places in `added`."""
    if isinstance(value, list):
        return [as_before_an_sdk(one, added, f"{place}[{n}]") for n, one in enumerate(value)]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, inner in value.items():
        name = "schema" if key == "schema_" else key
        own = f"{place}.{name}" if place else name
        if name == "receipt":
            kept[name] = inner
        elif name not in _ADDED_BY_THE_SDK and own not in added:
            kept[name] = as_before_an_sdk(inner, added, own)
            # An object that had only added fields was itself added.
            if kept[name] == {} and any(one.startswith(f"{own}.") for one in added):
                del kept[name]
    return kept
