"""Typed is the base of what a request has several kinds of: parts of content, items and tools."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Discriminator, Field, Tag, model_validator

from partywall.gateway.apis.fields import Fields, refusal

ONLY_TEXT = "models here read only text; leave this out, or send its text"
_LONGEST_TYPE = 60


class Typed(Fields):
    """Its `type` decides whether it is served, passed over whole, or refused."""

    type: str

    served_types: ClassVar[Mapping[str, Sequence[str]]] = {}  # each with the fields that it needs
    harmless_types: ClassVar[frozenset[str]] = frozenset()
    refused_types: ClassVar[Mapping[str, str]] = {}  # with the way out
    refuses_other_types: ClassVar[bool] = True

    @model_validator(mode="before")
    @classmethod
    def _by_its_type(cls, value: Any) -> Any:
        value = cls.in_usual_form(value)
        kind = value.get("type") if isinstance(value, dict) else None
        if not isinstance(kind, str) or kind in cls.served_types:
            return value
        if kind in cls.refused_types:
            raise refusal(f"its type is {kind}, but {cls.refused_types[kind]}")
        if cls.refuses_other_types and kind not in cls.harmless_types:
            kinds = ", ".join(cls.served_types or sorted(cls.harmless_types))
            raise refusal(f"its type is {kind[:_LONGEST_TYPE]!r}; use one of {kinds}")
        return {"type": kind[:_LONGEST_TYPE]}

    @classmethod
    def in_usual_form(cls, value: Any) -> Any:
        """For what clients write in more than one way."""
        return value

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> "Typed":
        for name in self.served_types.get(self.type, ()):
            if name not in self.model_fields_set:
                raise ValueError(f"one of type {self.type} needs `{name}`")
        return self

    @property
    def is_served(self) -> bool:
        return self.type in self.served_types

    def passed_over(self) -> Iterator[str]:
        return super().passed_over() if self.is_served else iter([self.type])


Part = TypeVar("Part")


def _form_of(content: Any) -> str | None:
    return "<text>" if isinstance(content, str) else "<parts>" if type(content) is list else None


# Errors leave a tag in angle brackets out of a field's name.
TextOr = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[list[Part], Field(fail_fast=True), Tag("<parts>")],
    Discriminator(
        _form_of,
        custom_error_type="content_type",
        custom_error_message="Input should be a string or a list",
    ),
]
