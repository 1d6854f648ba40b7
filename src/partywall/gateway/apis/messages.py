"""The messages of a chat, as OpenAI's and Workers AI's routes take them."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from partywall.gateway.apis.fields import (
    MOST_MESSAGES,
    MOST_TOOLS,
    Fields,
    Label,
    ToolName,
    only,
    text_in,
)
from partywall.json_values import Json

Role = Literal["system", "developer", "user", "assistant"]


def plain_message(role: str, content: str, **others: object) -> Json:
    """As a runtime takes it."""
    head = {"role": role, "content": content}
    return head | {name: value for name, value in others.items() if value}


def plain_call(identifier: str, name: str, arguments: str) -> Json:
    return {
        "id": identifier,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


class Function(Fields):
    name: ToolName
    arguments: str
    parsed_arguments: Any = None  # the SDK's own addition


class PastCall(Fields):
    id: Label
    type: Literal["function"] = "function"
    function: Function
    index: int = 0


class Message(Fields):
    role: Literal[Role, "tool"]
    content: Annotated[str, text_in("text")]
    name: Label = ""
    tool_calls: list[PastCall] = Field(default_factory=list, max_length=MOST_TOOLS, fail_fast=True)
    tool_call_id: Label = ""
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's name for it
    # Clients send a reply back as they got it.
    annotations: Annotated[list[Any], only([])] = Field(default_factory=list)
    parsed: Any = None

    @model_validator(mode="before")
    @classmethod
    def _assistant_may_be_silent(cls, value: Any) -> Any:
        match value:
            case {"role": "assistant"} if value.get("content") is None:
                return {**value, "content": ""}
        return value

    @model_validator(mode="after")
    def _suits_its_role(self) -> "Message":
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant's messages can have `tool_calls`")
        if self.tool_call_id and self.role != "tool":
            raise ValueError("only a tool's messages can have `tool_call_id`")
        return self

    def plain(self) -> Json:
        calls = [plain_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        reasoning = self.reasoning_content or self.reasoning
        return plain_message(
            self.role,
            self.content,
            name=self.name,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
            reasoning_content=reasoning if self.role == "assistant" else "",
        )


Messages = Annotated[list[Message], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
