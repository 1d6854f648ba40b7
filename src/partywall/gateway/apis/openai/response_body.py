"""The body of a request to /v1/responses. Nothing is stored, so each brings its whole history."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from partywall.errors import RequestError
from partywall.gateway.apis.completion_body import TopLogprobs
from partywall.gateway.apis.fields import Fields, TokenCount
from partywall.gateway.apis.messages import plain_message
from partywall.gateway.apis.openai.completion_bodies import OpenAiBody
from partywall.gateway.apis.openai.response_items import NOTHING_IS_STORED, Input, messages_in
from partywall.gateway.apis.openai.response_tools import CallableTool, ResponseTools
from partywall.gateway.apis.structured_outputs import ReplyFormat, StructuredFields
from partywall.gateway.apis.thinking import Effort, ThinkingFields
from partywall.gateway.apis.tools import AnyToolChoice, with_tools
from partywall.runtimes.job import Chat, Generation
from partywall.runtimes.output_format import OutputFormat

_LOGPROBS = "message.output_text.logprobs"


class TextOptions(Fields):
    format: ReplyFormat | None = None

    harmless = frozenset({"verbosity"})


class ResponseBody(OpenAiBody, StructuredFields, ThinkingFields):
    input: Input
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: ResponseTools = Field(default_factory=list)
    tool_choice: AnyToolChoice | None = None
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning_effort: Effort | None = None
    top_logprobs: TopLogprobs = 0
    include: list[str] = Field([], fail_fast=True)
    truncation: Literal["disabled", "auto"] = "disabled"  # nothing is cut either way
    metadata: Any = None  # it is only given back

    synonyms = dict.fromkeys(["max_tokens", "max_completion_tokens"], "max_output_tokens")
    harmless = frozenset({"client_metadata", "max_tool_calls", "context_management"})
    harmless |= {"access_programs", "background_options", "image"}
    refused = {
        **dict.fromkeys(["previous_response_id", "conversation"], NOTHING_IS_STORED),
        "background": "nothing is stored here; use `stream`, which keeps a long request alive",
        "prompt": "no prompts are stored here; send its text as `instructions`",
        "messages": "send them as `input`",
    }

    def generation(self) -> Generation:
        tools = self.callable_tools()
        wanted = with_tools(self._format(), tools, self.tool_choice, self.parallel_tool_calls)
        messages = [plain_message("system", self.instructions)] if self.instructions else []
        if not (messages := messages + messages_in(self.input)):
            raise RequestError("`input` has no message.", param="input")
        effort = self.effort(self.reasoning_effort)
        chat = Chat(messages, wanted, effort, self.template_options(effort))
        scored = self.top_logprobs or _LOGPROBS in self.include
        if scored and wanted.tools:
            message = "Logprobs cannot go with `tools` here; use /v1/chat/completions."
            raise RequestError(message, param="top_logprobs", code="unsupported_parameter")
        return self.make_generation(
            [chat], self.max_output_tokens, self.top_logprobs if scored else None
        )

    def callable_tools(self) -> list[CallableTool]:
        """An item may bring more, or bring again one that was to be loaded late."""
        own = [one for tool in self.tools for one in tool.members()]
        known = {(one.namespace, one.name) for one in own}
        added = (one for item in self.input for tool in item.tools for one in tool.members())
        by_name = {(one.namespace, one.name): one for one in added}
        return own + [one for name, one in by_name.items() if name not in known]

    def passed_over(self) -> Iterator[str]:
        yield from super().passed_over()
        yield from (f"include[].{one}" for one in self.include if one != _LOGPROBS)
        if self.truncation == "auto":
            yield "truncation"

    def _format(self) -> OutputFormat:
        other = self.reply_format()
        if not (schema := self.text.format.wanted("text.format") if self.text.format else None):
            return other
        if other:
            message = f"Give `text.format` or `{other.param}`, and not both."
            raise RequestError(message, param=other.param)
        return OutputFormat(schema=schema, param="text.format")
