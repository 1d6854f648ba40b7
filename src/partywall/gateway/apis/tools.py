"""Tools, and the choice among them.

Each API nests these a little differently, and each way is taken on every route. A tool that runs on
its provider's servers cannot work here, and is passed over.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from partywall.errors import RequestError
from partywall.gateway.apis.fields import (
    MOST_TOOLS,
    Fields,
    JsonSchema,
    ToolName,
    refusal,
    schema_of,
)
from partywall.gateway.apis.typed import Typed
from partywall.json_values import Json, at
from partywall.runtimes.output_format import OutputFormat, Schema, Tool

HOSTED_TOOLS = frozenset(
    {
        *("web_search", "web_search_2025_08_26"),
        *("web_search_preview", "web_search_preview_2025_03_11"),
        *("computer", "computer_use", "computer_use_preview", "file_search", "code_interpreter"),
        *("image_generation", "mcp", "clock", "programmatic_tool_calling", "tool_search"),
        *("shell", "local_shell", "apply_patch", "video_read"),
    }
)


def unwrapped(value: Any, key: str) -> Any:
    """From {"type": key, key: {...}} to one flat object."""
    if isinstance(value, dict) and isinstance(inner := value.get(key), dict):
        return {name: item for name, item in value.items() if name != key} | inner
    return value


def or_nested_under(key: str) -> ConfigDict:
    """Tells OpenAPI's readers what `unwrapped` allows."""

    def add(schema: dict[str, Any]) -> None:
        required = schema.pop("required", [])
        schema["properties"][key] = {"type": "object", "properties": dict(schema["properties"])}
        schema["anyOf"] = [{"required": required}, {"required": [key]}]

    return ConfigDict(json_schema_extra=add)


def parameters_of(document: Json, strict: bool) -> Schema:
    schema = schema_of(document, strict, "tools")
    return schema if document else Schema({"type": "object", "properties": {}}, strict)


def name_within(namespace: str, name: str) -> str:
    """As the model is shown it."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class NamedTool(Typed):
    """Its fields may also be nested under `function`."""

    model_config = or_nested_under("function")

    type: str = "function"
    name: ToolName = ""
    namespace: str = ""

    served_types = {"function": ["name"], "custom": ["name"]}
    harmless_types = HOSTED_TOOLS
    refuses_other_types = False

    @classmethod
    def in_usual_form(cls, value: Any) -> Any:
        return unwrapped(unwrapped(value, "function"), "custom")


def _empty_list_as_object(value: Any) -> Any:
    return {} if value == [] else value  # as PHP writes one


class FunctionTool(NamedTool):
    """Its fields may also be nested under `function`."""

    description: str | None = None
    parameters: Annotated[JsonSchema, BeforeValidator(_empty_list_as_object)] = {}
    strict: bool = False

    served_types = {"function": ["name"]}
    harmless_types = HOSTED_TOOLS | {"custom", "namespace"}
    synonyms = {"input_schema": "parameters"}
    harmless = frozenset({"async", "allowed_callers", "defer_loading", "output_schema"})
    harmless |= {"cache_control"}

    def shown(self) -> Iterator[Tool]:
        """What the model is shown of it."""
        if self.is_served:
            parameters = parameters_of(self.parameters, self.strict)
            yield Tool(name_within(self.namespace, self.name), self.description, parameters)


class ToolChoice(Fields):
    type: Literal["allowed_tools", "function"]
    mode: Literal["none", "auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], Field(max_length=MOST_TOOLS, fail_fast=True)] | None = None

    def names(self) -> list[str] | None:
        if self.tools is None:
            return None
        return [name_within(one.namespace, one.name) for one in self.tools if one.is_served]


def _as_allowed_tools(value: Any) -> Any:
    match value:
        case "none" | "auto" | "required" | "any":  # the last is Mistral's word
            return {"type": "allowed_tools", "mode": "required" if value == "any" else value}
        case str():
            raise ValueError("it should be none, auto, required, or an object")
        case {"type": "function" | "custom"}:
            return {"type": "function", "mode": "required", "tools": [value]}
    if isinstance(kind := at(value, "type"), str) and kind in HOSTED_TOOLS:
        raise refusal(f"{kind} cannot run here; offer a function that does the same")
    return unwrapped(value, "allowed_tools")


Tools = Annotated[list[FunctionTool], Field(max_length=MOST_TOOLS, fail_fast=True)]
AnyToolChoice = Annotated[
    ToolChoice, BeforeValidator(_as_allowed_tools, json_schema_input_type=str | dict[str, Any])
]


def with_tools(
    wanted: OutputFormat, tools: Sequence[FunctionTool], choice: ToolChoice | None, parallel: bool
) -> OutputFormat:
    if not (tools or choice):
        return wanted
    choice = choice or ToolChoice(type="allowed_tools")
    offered = [one for tool in tools for one in tool.shown()]
    parallel = parallel and choice.type != "function"
    return offering(wanted, offered, choice.mode, choice.names(), parallel)


def offering(
    wanted: OutputFormat,
    tools: Sequence[Tool],
    mode: str,
    names: Iterable[str] | None,
    parallel: bool,
) -> OutputFormat:
    """The model is shown only the tools that it may call: those named, or else all."""
    by_name = {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        raise RequestError("Two of the `tools` have the same name.", param="tools")
    if len(tools) > MOST_TOOLS:
        raise RequestError(f"A request may have {MOST_TOOLS} `tools` in all.", param="tools")
    names = list(by_name if names is None else dict.fromkeys(names))
    for name in names:
        if name not in by_name:
            message = (
                f"`tool_choice` names {name!r}, which is not among the `tools` that work here."
            )
            raise RequestError(message, param="tool_choice")
    if mode == "required" and not names:
        raise RequestError("`tool_choice` requires a call, but of no tool.", param="tool_choice")
    allowed = () if mode == "none" else tuple(by_name[name] for name in names)
    if allowed and wanted.pattern:
        message = f"A regex, a choice or a grammar in `{wanted.param}` cannot go with `tools`."
        raise RequestError(message, param=wanted.param)
    return replace(wanted, tools=allowed, must_call=mode == "required", parallel=parallel)
