"""Declares the small immutable objects of which every request, and every token, makes several."""

from dataclasses import dataclass, field
from typing import TypeVar

from typing_extensions import dataclass_transform

Kind = TypeVar("Kind")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def immutable(kind: type[Kind]) -> type[Kind]:
    """Only mypy enforces it. A frozen dataclass takes three times as long to make."""
    return dataclass(slots=True, unsafe_hash=True)(kind)
