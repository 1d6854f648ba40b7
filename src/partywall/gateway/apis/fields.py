"""Fields is the base of every part of a request. It refuses only what would change the meaning.

A field is served, passed over, or refused with the way out. One that nobody has declared is passed
over too, unless it looks like a misspelling. Whatever is passed over is named in a response header.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    model_validator,
)
from pydantic_core import CoreSchema, PydanticCustomError, to_json

from partywall.errors import RequestError
from partywall.json_values import Json
from partywall.runtimes.output_format import Schema

MOST_MESSAGES = 10_000
MOST_TOOLS = 512
MOST_SCHEMA_BYTES = 2**20
DEEPEST_SCHEMA = 64
MOST_FIELDS = 256  # in one object
REFUSED = "refused"  # the type of an error whose message is the way out

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_SHORTEST_MISSPELT = 5
_LONGEST_MISSPELT = 40


def refusal(way_out: str, field: str = "") -> PydanticCustomError:
    """For a validator to raise, about its own value or a field of that."""
    return PydanticCustomError(REFUSED, "{way_out}", {"way_out": way_out, "field": field})


class Fields(BaseModel):
    """A subclass adds to each of the three tables."""

    model_config = ConfigDict(
        extra="allow", strict=True, frozen=True, allow_inf_nan=False, defer_build=True
    )

    # Known to change nothing here: hints, and clients' own bookkeeping.
    harmless: ClassVar[frozenset[str]] = frozenset()
    # With the way out. An empty or false value asks for nothing, and is passed over.
    refused: ClassVar[Mapping[str, str]] = {}
    # Other servers' names for our fields.
    synonyms: ClassVar[Mapping[str, str]] = {}
    # Whether to look for misspellings. Not in a history, which may hold any server's fields.
    checks_spelling: ClassVar[bool] = True
    served: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls.served = frozenset(one.alias or name for name, one in cls.model_fields.items())
        bases = [base for base in reversed(cls.__mro__) if issubclass(base, Fields)]
        cls.harmless = frozenset().union(*(base.harmless for base in bases)) - cls.served
        synonyms = (pair for base in bases for pair in base.synonyms.items())
        cls.synonyms = {name: ours for name, ours in synonyms if name not in cls.served}
        taken = cls.served | cls.harmless | cls.synonyms.keys()
        cls.refused = {k: v for base in bases for k, v in base.refused.items() if k not in taken}

    @classmethod
    def __get_pydantic_json_schema__(
        cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler, /
    ) -> Json:
        described = handler(core_schema)
        notes = dict.fromkeys(sorted(cls.harmless), "Passed over.")
        notes |= {name: f"Another name for `{ours}`." for name, ours in cls.synonyms.items()}
        schema = handler.resolve_ref_schema(described)
        schema["properties"] |= {name: {"description": note} for name, note in notes.items()}
        if cls.refused:  # as properties, they would be shown and generated as fields to use
            schema["x-refused"] = dict(cls.refused)
        return described

    @model_validator(mode="before")
    @classmethod
    def _sorted_out(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if len(value) > MOST_FIELDS:
            raise ValueError(f"an object may have {MOST_FIELDS} fields")
        given = {name: item for name, item in value.items() if item is not None}
        for name in [name for name in given if name not in cls.served]:
            if ours := cls.synonyms.get(name):
                item = given.pop(name)
                if given.setdefault(ours, item) != item:
                    raise refusal(f"it differs from `{ours}`; give only one", name)
            elif name in cls.refused:
                if given[name]:
                    raise refusal(cls.refused[name], name)
            elif cls.checks_spelling and name not in cls.harmless:
                for meant in filter(None, map(_near_misses(cls.served).get, _slips_of(name))):
                    if meant not in given:
                        raise refusal(f"did you mean `{meant}`?", name)
        return given

    def passed_over(self) -> Iterator[str]:
        """As in `messages[].refusal`. A subclass adds the values that it passes over."""
        yield from self.__pydantic_extra__ or ()
        for name in sorted(self.model_fields_set & self.__dict__.keys()):
            value = self.__dict__[name]
            kind = type(value)
            if kind is list:
                if value and isinstance(value[0], Fields):
                    yield from (f"{name}[].{inner}" for one in value for inner in one.passed_over())
            elif kind is WithoutOutsideReferences:
                yield f"{type(self).model_fields[name].alias or name}.$ref"
            elif isinstance(value, Fields):
                yield from (f"{name}.{inner}" for inner in value.passed_over())


def _slips_of(name: str) -> list[str]:
    """Two names have one in common if they differ only in case, in punctuation, or by a letter."""
    letters = name[:_LONGEST_MISSPELT].lower().replace("_", "").replace("-", "")
    places = range(len(letters)) if len(letters) >= _SHORTEST_MISSPELT else ()
    return [letters, *(letters[:place] + letters[place + 1 :] for place in places)]


@cache
def _near_misses(names: frozenset[str]) -> dict[str, str]:
    return {slip: name for name in sorted(names) for slip in _slips_of(name)}


@dataclass(frozen=True)
class Only:
    """Annotates a field that clients send with a value that asks for nothing."""

    allowed: object
    way_out: str

    def __get_pydantic_core_schema__(self, kind: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return AfterValidator(self._check).__get_pydantic_core_schema__(kind, handler)

    def __get_pydantic_json_schema__(
        self, core_schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> Json:
        return handler(core_schema) | {"const": self.allowed}

    def _check(self, value: Any) -> Any:
        if value != self.allowed:
            raise refusal(self.way_out)
        return value


class WithoutOutsideReferences(dict[str, Any]):
    """A schema that had references to other documents, which an engine might have fetched."""


def _checked_schema(schema: Json) -> Json:
    if len(to_json(schema)) > MOST_SCHEMA_BYTES:
        raise ValueError(f"a schema may have {MOST_SCHEMA_BYTES >> 20} MB")
    refers_outside = False
    level: list[Any] = [schema]
    for _ in range(DEEPEST_SCHEMA):
        references = (
            part.get(name) for part in level if type(part) is dict for name in _REFERENCES
        )
        refers_outside = refers_outside or any(map(_is_outside, references))
        inner = (one for part in level for one in (part.values() if type(part) is dict else part))
        if not (level := [part for part in inner if isinstance(part, dict | list)]):
            return WithoutOutsideReferences(_within_itself(schema)) if refers_outside else schema
    raise ValueError(f"a schema may be nested {DEEPEST_SCHEMA} deep")


def _is_outside(target: object) -> bool:
    return isinstance(target, str) and not target.startswith("#")


def _within_itself(part: Any) -> Any:
    if isinstance(part, dict):
        kept = (
            pair for pair in part.items() if not (pair[0] in _REFERENCES and _is_outside(pair[1]))
        )
        return {name: _within_itself(value) for name, value in kept}
    return list(map(_within_itself, part)) if isinstance(part, list) else part


def schema_of(document: Json, strict: bool, param: str) -> Schema:
    if strict and isinstance(document, WithoutOutsideReferences):
        message = f"In `{param}`, a strict schema's $ref must start with #, and so stay within it."
        raise RequestError(message, param=param, code="invalid_value")
    return Schema(document, strict)


def is_tokens(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.:-]{1,128}", name):
        raise ValueError("it should be 1 to 128 letters, digits, dashes, dots or underscores")
    return name


def _whole(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


# JSON has one kind of number, and some languages write 100 as 100.0. It follows any bounds.
WHOLE = BeforeValidator(_whole)
JsonSchema = Annotated[Json, AfterValidator(_checked_schema)]
ToolName = Annotated[str, AfterValidator(_checked_name)]
Label = Annotated[str, Field(max_length=1024)]
TokenCount = Annotated[int, Field(ge=1), WHOLE]
