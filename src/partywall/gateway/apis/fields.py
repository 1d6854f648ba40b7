"""What the request bodies of every API have in common. A field that is not named is refused."""

import re
from itertools import islice
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)
from pydantic_core import to_json

from partywall.json_values import Json

MOST_CHOICES = 128
MOST_MESSAGES = 10_000
MOST_TOOLS = 512
MOST_SCHEMA_BYTES = 2**20
DEEPEST_SCHEMA = 64
_MORE_THAN_ANY_MODEL_HAS = 128  # fields


class Fields(BaseModel):
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        given = ((name, item) for name, item in value.items() if item is not None)
        if len(value) <= _MORE_THAN_ANY_MODEL_HAS:
            return dict(given)
        # Each unknown field would be an error of its own, and only the first is told.
        known = {field.alias or name for name, field in cls.model_fields.items()}
        fields = dict(islice(given, _MORE_THAN_ANY_MODEL_HAS))
        return fields | {name: value[name] for name in known if value.get(name) is not None}


def only(*allowed: object) -> AfterValidator:
    """For a field that clients send with a value that asks for nothing."""

    def check(value: Any) -> Any:
        if value not in allowed:
            raise ValueError("this value is not supported")
        return value

    return AfterValidator(check)


def text_in(*kinds: str) -> BeforeValidator:
    """For content that is a string, or a list of parts of these types."""

    def joined(content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            match part:
                case {"type": str(kind)} if kind not in kinds:
                    wanted = " or ".join(map(repr, kinds))
                    raise ValueError(
                        f"only parts of type {wanted} are supported, not {kind[:40]!r}"
                    )
                case {"type": str(), "text": str()}:
                    pass
                case _:
                    raise ValueError(f'each part should be {{"type": "{kinds[0]}", "text": "..."}}')
        return "\n".join(part["text"] for part in content)

    return BeforeValidator(joined, json_schema_input_type=str | list[dict[str, Any]])


def _checked_schema(schema: Json) -> Json:
    if len(to_json(schema)) > MOST_SCHEMA_BYTES:
        raise ValueError(f"a schema may have {MOST_SCHEMA_BYTES >> 20} MB")
    level: list[Any] = [schema]
    for _ in range(DEEPEST_SCHEMA):
        # An engine might fetch any other.
        for part in level:
            for name in ("$ref", "$dynamicRef", "$recursiveRef") if isinstance(part, dict) else ():
                if isinstance(part.get(name), str) and not part[name].startswith("#"):
                    raise ValueError(f"a {name} must start with #, and so stay within its schema")
        inner = (one for part in level for one in (part.values() if type(part) is dict else part))
        if not (level := [part for part in inner if isinstance(part, dict | list)]):
            return schema
    raise ValueError(f"a schema may be nested {DEEPEST_SCHEMA} deep")


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.:-]{1,128}", name):
        raise ValueError("it should be 1 to 128 letters, digits, dashes, dots or underscores")
    return name


def _token_id(key: str) -> str:
    if not (key.isascii() and key.isdigit() and len(key) <= 10):
        raise ValueError("each key should be a token id")
    return key


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


JsonSchema = Annotated[Json, AfterValidator(_checked_schema)]
ToolName = Annotated[str, AfterValidator(_checked_name)]
Label = Annotated[str, Field(max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenCount = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Bias = dict[Annotated[str, AfterValidator(_token_id)], Annotated[float, Field(ge=-100, le=100)]]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=16, fail_fast=True),
    BeforeValidator(_as_list, json_schema_input_type=str | list[str]),
]
