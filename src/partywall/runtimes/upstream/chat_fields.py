"""The fields of a chat that an engine's template reads, both to count it and to complete it."""

from partywall.json_values import Json
from partywall.runtimes.job import Chat

_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id")


def chat_fields(chat: Chat, mark: Json | None = None) -> Json:
    """All that an engine's template is given."""
    wanted = chat.output_format
    messages = [{name: m[name] for name in _MESSAGE_FIELDS if name in m} for m in chat.messages]
    tools = [tool.described() for tool in wanted.tools]
    for tool, described in zip(wanted.tools, tools, strict=True):
        if tool.parameters.strict:
            described["function"]["strict"] = True
        # The model reads the mark, so it is added only where a grammar will be compiled.
        if mark and (tool.parameters.strict or wanted.must_call):
            described["function"]["parameters"] = tool.parameters.document | mark
    fields = {"messages": messages, "tools": tools, "reasoning_effort": chat.effort}
    return {name: value for name, value in fields.items() if value}
