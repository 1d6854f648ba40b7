"""Writes JSON in pieces, so that a listing of any length takes little memory."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class LongText:
    """A string that is made piece by piece, each time it is read."""

    pieces: Callable[[], Iterable[str]]


def json_pieces(value: object) -> Iterator[str]:
    """Any iterable is an array."""
    try:
        yield json.dumps(value)
    except TypeError:
        yield from _lazily(value)


def _lazily(value: object) -> Iterator[str]:
    if isinstance(value, LongText):
        yield '"'
        yield from (json.dumps(piece)[1:-1] for piece in value.pieces())
        yield '"'
    elif isinstance(value, Mapping):
        for number, (key, inner) in enumerate(value.items()):
            yield f"{', ' if number else '{'}{json.dumps(key)}: "
            yield from json_pieces(inner)
        yield "}"
    elif isinstance(value, Iterable):
        yield "["
        for number, item in enumerate(value):
            yield ", " * bool(number)
            yield from json_pieces(item)
        yield "]"
    else:
        raise TypeError(f"{type(value).__name__} is not JSON")
