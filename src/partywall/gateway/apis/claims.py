"""What a saved response says, in a form that ids, times and the cutting into chunks do not change.

A response may have been tampered with in any way, so nothing here assumes a shape.
"""

from dataclasses import dataclass, field
from typing import Any

from partywall.json_values import at


@dataclass
class ResponseClaims:
    said: dict[str, list[Any]] = field(default_factory=dict)  # by the place of each thing said
    counts: set[tuple[int | None, ...]] = field(default_factory=set)

    def add(self, place: object, piece: Any) -> None:
        if piece:
            more = piece if isinstance(piece, str | list) else [piece]
            self.said.setdefault(repr(place), []).extend(more)

    def count(
        self, usage: Any, names: tuple[str, str] = ("prompt_tokens", "completion_tokens")
    ) -> None:
        if usage:
            self.counts.add(
                tuple(n if type(n := at(usage, name)) is int else None for name in names)
            )
