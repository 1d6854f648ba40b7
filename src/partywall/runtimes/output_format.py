"""The format that a chat's reply must have: free text, JSON, or calls of tools."""

from dataclasses import dataclass, field

from partywall.json_values import Json
from partywall.values import immutable


@dataclass(frozen=True, slots=True)
class Schema:
    document: Json = field(repr=False)
    strict: bool = False  # a keyword that cannot be enforced is refused, and not passed over


ANY_OBJECT = Schema({"type": "object"})


@dataclass(frozen=True, slots=True)
class Tool:
    name: str = field(repr=False)
    description: str | None = field(repr=False)
    parameters: Schema

    def described(self) -> Json:
        """As OpenAI's API and chat templates have it."""
        purpose = {"description": self.description} if self.description else {}
        function = {"name": self.name, **purpose, "parameters": self.parameters.document}
        return {"type": "function", "function": function}


@immutable
class OutputFormat:
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    parallel: bool = True
    schema: Schema | None = None
    param: str = "response_format"  # what the caller named the schema

    def __bool__(self) -> bool:
        return bool(self.tools or self.schema)
