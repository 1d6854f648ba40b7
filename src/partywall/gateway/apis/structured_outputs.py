"""The fields that hold a reply to JSON, a regular expression or a grammar."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from partywall.errors import RequestError
from partywall.gateway.apis.fields import Fields, JsonSchema, schema_of
from partywall.gateway.apis.tools import or_nested_under, unwrapped
from partywall.runtimes.output_format import ANY_OBJECT, FREE_TEXT, OutputFormat, Pattern, Schema

_LONGEST_PATTERN = 2**16
_MOST_OPTIONS = 1024
# vLLM's older fields, SGLang's and llama.cpp's, by their names in `structured_outputs`.
_AT_THE_TOP = {
    **{f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")},
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "grammar": "grammar",
}


class ReplyFormat(Fields):
    """Its fields may also be nested under `json_schema`."""

    model_config = or_nested_under("json_schema")

    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    description: str = ""
    document: JsonSchema | None = Field(None, alias="schema")
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, value: Any) -> Any:
        match value:
            # Workers AI puts the schema itself there.
            case {"json_schema": dict(inner), **rest} if not inner.keys() & {"name", "schema"}:
                return rest | {"schema": inner}
        return unwrapped(value, "json_schema")

    def wanted(self, param: str = "response_format") -> Schema | None:
        if self.document is not None:
            return schema_of(self.document, self.strict, param)
        return None if self.type == "text" else ANY_OBJECT

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> "ReplyFormat":
        if self.type == "text" and self.document is not None:
            raise ValueError("a `schema` goes with the type json_schema")
        if self.type == "json_schema" and self.document is None and not self.name:
            raise ValueError("the type json_schema needs a `schema`")
        return self


def _parsed(value: Any) -> Any:
    return from_json(value, allow_inf_nan=False) if isinstance(value, str) else value


Source = Annotated[str, Field(min_length=1, max_length=_LONGEST_PATTERN)]
Options = Annotated[list[Source], Field(min_length=1, max_length=_MOST_OPTIONS, fail_fast=True)]


class StructuredOutputs(Fields):
    """As vLLM has it."""

    document: Annotated[JsonSchema, BeforeValidator(_parsed)] | None = Field(None, alias="json")
    json_object: bool = False
    regex: Source | None = None
    choice: Options | None = None
    grammar: Source | None = None

    harmless = frozenset({"disable_any_whitespace", "whitespace_pattern", "disable_fallback"})
    refused = {
        "structural_tag": "use `tools`, or a `grammar`",
        "disable_additional_properties": "set `additionalProperties` to false in the schema",
    }

    @model_validator(mode="after")
    def _has_one_constraint(self) -> "StructuredOutputs":
        given = [self.document is not None, self.json_object, self.regex, self.choice, self.grammar]
        if sum(map(bool, given)) != 1:
            raise ValueError("it should have one of json, json_object, regex, choice and grammar")
        return self

    def wanted(self) -> OutputFormat:
        param = "structured_outputs"
        if self.regex:
            return OutputFormat(pattern=Pattern("regex", self.regex), param=param)
        if self.grammar:
            return OutputFormat(pattern=Pattern("grammar", self.grammar), param=param)
        if self.choice:
            return OutputFormat(pattern=Pattern.one_of(self.choice), param=param)
        schema = ANY_OBJECT if self.document is None else Schema(self.document)
        return OutputFormat(schema=schema, param=param)


class StructuredFields(Fields):
    response_format: ReplyFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    harmless = frozenset({"guided_decoding_backend", "guided_whitespace_pattern"})

    @model_validator(mode="before")
    @classmethod
    def _gathered(cls, value: Any) -> Any:
        if not isinstance(value, dict) or _AT_THE_TOP.keys().isdisjoint(value):
            return value
        given = {kind: value[name] for name, kind in _AT_THE_TOP.items() if value.get(name)}
        own = value.get("structured_outputs") or {}
        rest = {name: one for name, one in value.items() if name not in _AT_THE_TOP}
        return rest | {"structured_outputs": given | own} if given and type(own) is dict else rest

    def reply_format(self) -> OutputFormat:
        schema = self.response_format.wanted() if self.response_format else None
        if not self.structured_outputs:
            return OutputFormat(schema=schema) if schema else FREE_TEXT
        if schema:
            message = "Give `response_format` or `structured_outputs`, and not both."
            raise RequestError(message, param="structured_outputs")
        return self.structured_outputs.wanted()
