"""Tools, the choice among them, and the format of a reply.

Each API nests these a little differently, and each way is taken on every route.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from partywall.errors import RequestError
from partywall.gateway.apis.fields import MOST_TOOLS, Fields, JsonSchema, ToolName
from partywall.runtimes.output_format import ANY_OBJECT, OutputFormat, Schema, Tool


def _unwrapped(value: Any, key: str) -> Any:
    """From {"type": key, key: {...}} to one flat object."""
    if isinstance(value, dict) and isinstance(inner := value.get(key), dict):
        return {name: item for name, item in value.items() if name != key} | inner
    return value


def _or_nested_under(key: str) -> ConfigDict:
    """Tells OpenAPI's readers what `_unwrapped` allows."""

    def add(schema: dict[str, Any]) -> None:
        required = schema.pop("required", [])
        schema["properties"][key] = {"type": "object", "properties": dict(schema["properties"])}
        schema["anyOf"] = [{"required": required}, {"required": [key]}]

    return ConfigDict(json_schema_extra=add)


class NamedTool(Fields):
    model_config = _or_nested_under("function")

    type: Literal["function"] = "function"
    name: ToolName

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, value: Any) -> Any:
        return _unwrapped(value, "function")


class FunctionTool(NamedTool):
    """Its fields may also be nested under `function`."""

    description: str | None = None
    parameters: JsonSchema = Field(default_factory=dict)
    strict: bool = False

    def tool(self) -> Tool:
        parameters = self.parameters or {"type": "object", "properties": {}}
        return Tool(self.name, self.description, Schema(parameters, self.strict))


class ToolChoice(Fields):
    type: Literal["allowed_tools", "function"]
    mode: Literal["none", "auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], Field(max_length=MOST_TOOLS, fail_fast=True)] | None = None


def _as_allowed_tools(value: Any) -> Any:
    match value:
        case "none" | "auto" | "required":
            return {"type": "allowed_tools", "mode": value}
        case str():
            raise ValueError("it should be none, auto, required, or an object")
        case {"type": "function"}:
            return {"type": "function", "mode": "required", "tools": [value]}
    return _unwrapped(value, "allowed_tools")


class ReplyFormat(Fields):
    """Its fields may also be nested under `json_schema`."""

    model_config = _or_nested_under("json_schema")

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
        return _unwrapped(value, "json_schema")

    def wanted(self) -> Schema | None:
        if self.document is not None:
            return Schema(self.document, self.strict)
        return None if self.type == "text" else ANY_OBJECT

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> "ReplyFormat":
        if (self.type == "json_schema") != (self.document is not None):
            raise ValueError("a `schema` goes with the type json_schema, and only with that")
        return self


Tools = Annotated[list[FunctionTool], Field(max_length=MOST_TOOLS, fail_fast=True)]
AnyToolChoice = Annotated[
    ToolChoice, BeforeValidator(_as_allowed_tools, json_schema_input_type=str | dict[str, Any])
]


def make_output_format(
    tools: Sequence[FunctionTool],
    choice: ToolChoice | None,
    parallel: bool,
    reply_format: ReplyFormat | None,
    param: str = "response_format",
) -> OutputFormat:
    """The model is shown only the tools that it may call."""
    schema = reply_format.wanted() if reply_format else None
    if not (tools or choice):
        return OutputFormat(parallel=parallel, schema=schema, param=param)
    by_name = {tool.name: tool.tool() for tool in tools}
    if len(by_name) < len(tools):
        raise RequestError("Two of the `tools` have the same name.", param="tools")
    choice = choice or ToolChoice(type="allowed_tools")
    names = list(by_name) if choice.tools is None else [tool.name for tool in choice.tools]
    for name in names:
        if name not in by_name:
            message = f"`tool_choice` names {name!r}, which is not among the `tools`."
            raise RequestError(message, param="tool_choice")
    if choice.mode == "required" and not names:
        raise RequestError("`tool_choice` requires a call, but of no tool.", param="tool_choice")
    return OutputFormat(
        () if choice.mode == "none" else tuple(by_name[name] for name in dict.fromkeys(names)),
        must_call=choice.mode == "required",
        parallel=parallel and choice.type != "function",
        schema=schema,
        param=param,
    )
