"""The tools of Anthropic's API, the choice among them, and the changes that a history makes."""

from partywall.gateway.apis.fields import JsonSchema, ToolName
from partywall.gateway.apis.tools import parameters_of
from partywall.gateway.apis.typed import Typed
from partywall.runtimes.output_format import Tool

# Those that Anthropic's servers run, or that only its models know, each with its versions.
_BUILT_IN = {
    "advisor": [20260301],
    "bash": [20241022, 20250124],
    "browser_toolset": [20260801],
    "code_execution": [20250522, 20250825, 20260120, 20260521],
    "computer": [20241022, 20250124, 20251124],
    "computer_toolset": [20260801],
    "mcp_toolset": [],
    "memory": [20250818],
    "text_editor": [20241022, 20250124, 20250429, 20250728],
    "tool_search_tool_bm25": [20251119],
    "tool_search_tool_regex": [20251119],
    "wait": [20261101],
    "web_fetch": [20250910, 20260209, 20260309, 20260318],
    "web_search": [20250305, 20260209, 20260318],
}


class ClientTool(Typed):
    type: str = "custom"
    name: ToolName = ""
    description: str | None = None
    input_schema: JsonSchema = {}
    strict: bool = False

    served_types = {"custom": ["name"]}
    harmless_types = frozenset(_BUILT_IN)
    harmless_types |= {f"{name}_{day}" for name, days in _BUILT_IN.items() for day in days}
    refuses_other_types = False
    synonyms = {"parameters": "input_schema"}
    harmless = frozenset({"cache_control", "allowed_callers", "defer_loading", "input_examples"})
    harmless |= {"eager_input_streaming"}

    def shown(self) -> Tool:
        parameters = parameters_of(self.input_schema, self.strict)
        return Tool(self.name, self.description, parameters)


class ToolMode(Typed):
    name: ToolName = ""
    disable_parallel_tool_use: bool = False

    served_types = {"auto": [], "none": [], "any": [], "tool": ["name"]}


class ChangedTool(Typed):
    """What a message adds to the request's tools, or takes from them."""

    name: str = ""
    definition: ClientTool | None = None

    served_types = {"tool_reference": ["name"], "tool_definition": ["definition"]}
    harmless_types = frozenset({"mcp_tool_reference", "mcp_toolset_reference"})


def tools_after(declared: list[ClientTool], changes: list[tuple[str, ChangedTool]]) -> list[Tool]:
    """Each change comes with its block's type."""
    defined = {one.definition.name: one.definition for _, one in changes if one.definition}
    last_change = {(one.definition or one).name: kind for kind, one in changes}
    tools = [*(tool for tool in declared if tool.name not in defined), *defined.values()]
    offered = (tool for tool in tools if last_change.get(tool.name) != "tool_removal")
    return [tool.shown() for tool in offered if tool.is_served]
