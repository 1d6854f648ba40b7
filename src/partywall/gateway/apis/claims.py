"""What a saved response says, in a form that ids, times and the cutting into chunks do not change.

A response may have been tampered with in any way, so nothing here assumes a shape.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

# No replay could say what these were. The last two are the SDK's own additions.
_NOT_CLAIMS = {"id", "item_id", "call_id", "created", "created_at", "cached_tokens", "receipt"}
_NOT_CLAIMS |= {"parsed", "parsed_arguments"}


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
