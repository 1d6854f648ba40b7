"""The tools of the Responses API: functions, custom tools, and namespaces of either."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from partywall.gateway.apis.fields import MOST_TOOLS
from partywall.gateway.apis.tools import HOSTED_TOOLS, FunctionTool, name_within
from partywall.gateway.apis.typed import Typed
from partywall.json_values import Json
from partywall.runtimes.output_format import Schema, Tool

_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class CustomFormat(Typed):
    """Of a custom tool's text."""

    definition: str = ""
    syntax: str = ""

    served_types = {"text": [], "grammar": []}
    refuses_other_types = False


class CallableTool(FunctionTool):
    format: CustomFormat = CustomFormat(type="text")

    served_types = {"function": ["name"], "custom": ["name"]}
    harmless_types = HOSTED_TOOLS

    def shown(self) -> Iterator[Tool]:
        if self.type != "custom":
            yield from super().shown()
            return
        grammar = self.format.definition
        rule = f"`input` must follow this grammar:\n{grammar}" if grammar else None
        description = "\n".join(filter(None, [self.description, rule]))
        yield Tool(name_within(self.namespace, self.name), description, Schema(_ONE_STRING))

    def passed_over(self) -> Iterator[str]:
        yield from super().passed_over()
        if self.format.definition:  # it is described, and not enforced
            yield "format"


class ResponseTool(CallableTool):
    tools: list[CallableTool] = Field(default_factory=list, max_length=MOST_TOOLS, fail_fast=True)

    served_types = {**CallableTool.served_types, "namespace": ["name", "tools"]}

    def members(self) -> list[CallableTool]:
        if self.type != "namespace":
            return [self]
        return [tool.model_copy(update={"namespace": self.name}) for tool in self.tools]

    def echoed(self) -> Json:
        if self.type == "function":
            return self.model_dump(include={"type", "name", "description", "parameters", "strict"})
        return self.model_dump(exclude_unset=True)


ResponseTools = Annotated[list[ResponseTool], Field(max_length=MOST_TOOLS, fail_fast=True)]
