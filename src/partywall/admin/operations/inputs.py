"""The kinds of value that operations take, as JSON, a query string or a command gives them."""

import difflib
import unicodedata
from collections.abc import Mapping
from datetime import UTC, date, datetime
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
)

from partywall.errors import InvalidFieldError
from partywall.times import Month

_YEARS = range(1970, 9000)
_NOT_IN_A_LINE = ("Cc", "Cs", "Zl", "Zp")


def _is_one_line(text: str) -> bool:
    return not any(unicodedata.category(letter) in _NOT_IN_A_LINE for letter in text)


def _one_line(text: str) -> str:
    if not _is_one_line(text):
        raise ValueError("it must be one line of text")
    return text


def _lines(text: str) -> str:
    lines = text.strip().splitlines()
    if not _is_one_line("".join(lines).replace("\t", " ")):
        raise ValueError("it must be text, with no control characters")
    return "\n".join(lines)


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a whole number")
    return value


def _moment(value: Any) -> datetime:
    try:
        moment = datetime.fromisoformat(value.strip().upper())
    except (ValueError, AttributeError):
        raise ValueError("it should be like 2026-12-31 or 2026-12-31T09:30:00Z") from None
    if moment.year not in _YEARS:
        raise ValueError(f"it must be from {_YEARS.start} on, and before {_YEARS.stop}")
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _text_like(example: str, **more: str) -> WithJsonSchema:
    return WithJsonSchema({"type": "string", "examples": [example], **more})


Line = Annotated[str, Field(max_length=1000), AfterValidator(_one_line)]
FilledLine = Annotated[str, Field(max_length=1000, pattern=r"\S"), AfterValidator(_one_line)]
Lines = Annotated[str, Field(max_length=10_000), AfterValidator(_lines)]
Whole = Annotated[int, Field(ge=0, le=2**40), BeforeValidator(_no_boolean)]
Quota = Annotated[int, Field(ge=1, lt=10**15), BeforeValidator(_no_boolean)]
ModelNames = Annotated[list[FilledLine], Field(max_length=1000)]
# Seconds since 1970.
Time = Annotated[
    float,
    PlainValidator(lambda value: _moment(value).timestamp()),
    _text_like("2026-12-31T09:30:00Z", format="date-time"),
]
Day = Annotated[
    date,
    PlainValidator(lambda value: _moment(value).date()),
    _text_like("2026-12-31", format="date"),
]
SomeMonth = Annotated[
    Month,
    PlainValidator(Month.from_text),
    _text_like("2026-12"),
    Field(default_factory=Month.current, description="In UTC. Default: this month."),
]


class Input(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    def others_than(self, *names: str) -> dict[str, Any]:
        """The fields that were given, so that a null can be told from nothing."""
        wanted = self.model_fields_set.difference(names)
        return {name: value for name, value in self if name in wanted}


class Paging(Input):
    limit: int = Field(default=500, ge=1, le=1000)
    cursor: str = Field(
        default="",
        max_length=10_000,
        validation_alias=AliasChoices("cursor", "after"),
        description="The `next` of the page before.",
    )


SomeInput = TypeVar("SomeInput", bound=Input)


def checked(kind: type[SomeInput], fields: Mapping[str, object]) -> SomeInput:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        # A misspelt field also makes the right one missing, and says more.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    name = ascii(problem["loc"][0] if problem["loc"] else "")[1:-1][:80]
    match problem["type"]:
        case "extra_forbidden":
            close = difflib.get_close_matches(name, kind.model_fields, n=1)
            known = ", ".join(kind.model_fields) or "none"
            hint = f"did you mean {close[0]}?" if close else f"it takes {known}"
            raise InvalidFieldError(name, f"there is no such field here; {hint}")
        case "missing":
            raise InvalidFieldError(name, "this is required")
        case "int_parsing" | "int_type":
            raise InvalidFieldError(name, "it should be a whole number")
        case "string_pattern_mismatch" if problem["ctx"]["pattern"] == r"\S":
            raise InvalidFieldError(name, "it must be one line of text, and not empty")
    reason = problem["msg"].removeprefix("Value error, ")
    raise InvalidFieldError(name, reason[0].lower() + reason[1:])
