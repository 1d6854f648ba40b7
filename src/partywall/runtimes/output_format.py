"""The format that a reply must have: free text, JSON, a pattern, or calls of tools."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from partywall.json_values import Json


@dataclass(frozen=True, slots=True)
class Schema:
    document: Json = field(repr=False)
    strict: bool = False  # a keyword that cannot be enforced is refused, and not passed over


ANY_OBJECT = Schema({"type": "object"})


@dataclass(frozen=True, slots=True)
class Pattern:
    kind: Literal["regex", "grammar"]  # a grammar is in GBNF, or in Lark
    source: str = field(repr=False)

    @staticmethod
    def one_of(options: Iterable[str]) -> "Pattern":
        """As a grammar, which every engine takes."""
        quoted = (json.dumps(option, ensure_ascii=False) for option in options)
        return Pattern("grammar", f"root ::= {' | '.join(quoted)}")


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


@dataclass(frozen=True, slots=True)
class OutputFormat:
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    parallel: bool = True
    schema: Schema | None = None
    pattern: Pattern | None = None  # never beside tools or a schema
    param: str = "response_format"  # what the caller named the schema or the pattern

    def __bool__(self) -> bool:
        return bool(self.tools or self.schema or self.pattern)

    def loose_params(self) -> list[str]:
        """The fields whose schemas may be loosened."""
        params = ["tools[].parameters"] * any(not one.parameters.strict for one in self.tools)
        return params + [self.param] * bool(self.schema and not self.schema.strict)


FREE_TEXT = OutputFormat()
