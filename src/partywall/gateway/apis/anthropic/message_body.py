"""The bodies of requests to /v1/messages, and to its count_tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from partywall.errors import RequestError
from partywall.gateway.apis.anthropic.blocks import TextBlock, Turn, changes_in, merged, text_in
from partywall.gateway.apis.anthropic.client_tools import ClientTool, ToolMode, tools_after
from partywall.gateway.apis.completion_body import Body, Strings
from partywall.gateway.apis.fields import (
    MOST_MESSAGES,
    MOST_TOOLS,
    WHOLE,
    Fields,
    JsonSchema,
)
from partywall.gateway.apis.messages import plain_message
from partywall.gateway.apis.request_body import EndUser
from partywall.gateway.apis.thinking import Effort, ThinkingFields, ThinkingSwitch, switched
from partywall.gateway.apis.tools import offering
from partywall.gateway.apis.typed import TextOr, Typed
from partywall.runtimes.job import Chat, Generation
from partywall.runtimes.output_format import OutputFormat, Schema

_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_NOTHING_IS_STORED = "nothing is stored here; send the whole history as `messages`"


class JsonFormat(Fields):
    type: Literal["json_schema"]
    document: JsonSchema = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: JsonFormat | None = None

    harmless = frozenset({"task_budget"})


class ThinkingConfig(ThinkingSwitch):
    display: str = "summarized"  # that is, whole

    harmless = frozenset({"block_binding"})

    def passed_over(self) -> Iterator[str]:
        yield from super().passed_over()
        if self.display not in ("summarized", "omitted"):
            yield "display"


class RequestMetadata(Fields):
    user_id: EndUser = ""


class ThreadMode(Typed):
    """A request that asks for a thread has its whole history, and so can be served."""

    harmless_types = frozenset({"create"})
    refused_types = {"continue": _NOTHING_IS_STORED}


class CountBody(Body, ThinkingFields):
    model: str
    thread: ThreadMode | None = None  # first, since a request that continues one lacks much else
    messages: list[Turn] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    system: TextOr[TextBlock] = ""
    tools: list[ClientTool] = Field(default_factory=list, max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: ToolMode = ToolMode(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonFormat | None = None  # its older place
    metadata: RequestMetadata = RequestMetadata()
    stop: Strings = Field(default_factory=list, alias="stop_sequences")

    synonyms = {"stop": "stop_sequences"}
    # Every prompt is cached, marked or not.
    harmless = frozenset({"cache_control", "service_tier", "speed", "diagnostics", "max_tokens"})
    harmless |= {"context_management", "compaction", "billing_policy", "server_timeout_minutes"}
    harmless |= {"fallbacks", "fallback_credit_token", "resumption", "anthropic_version"}
    refused = {
        "container": "no code runs here; offer a tool that runs it",
        "mcp_servers": "this server calls no other; offer their tools as your own",
        "inference_geo": "a model runs where its operator has put it; ask them, and leave this out",
        "response_format": "use `output_config.format`",
    }

    @property
    def end_user(self) -> str:
        return super().end_user or self.metadata.user_id

    def model_name(self, path_params: Mapping[str, str]) -> str:
        return self.model

    def generation(self) -> Generation:
        return replace(self.make_generation([self.chat()], None), stream=False, only_counts=True)

    def chat(self) -> Chat:
        """A last message of the assistant's is the start of its reply."""
        effort = self.effort(self.output_config.effort)
        # As at Anthropic, a model thinks only if it is asked to.
        options = self.template_options(effort) or switched(None if effort else False)
        if not (messages := merged(self._messages())):
            raise RequestError("`messages` has nothing for the model to read.", param="messages")
        chat = Chat(messages, self._output_format(), effort, options)
        last = chat.messages[-1]
        is_begun = last["role"] == "assistant" and "tool_calls" not in last
        return chat.continued("messages") if is_begun else chat

    def _messages(self) -> Iterator[dict[str, Any]]:
        if system := text_in(self.system):
            yield plain_message("system", system)
        asked = (place for place, turn in enumerate(self.messages) if turn.role == "user")
        last_asked = max(asked, default=0)
        for place, turn in enumerate(self.messages):
            if turn.clear_at == "never" or place >= last_asked:
                yield from turn.plain()

    def _output_format(self) -> OutputFormat:
        given = self.output_config.format or self.output_format
        schema = Schema(given.document) if given else None
        choice = self.tool_choice
        changes = [change for turn in self.messages for change in changes_in(turn.content)]
        return offering(
            OutputFormat(schema=schema, param="output_config.format"),
            tools_after(self.tools, changes),
            _MODES[choice.type],
            [choice.name] if choice.type == "tool" else None,
            parallel=not choice.disable_parallel_tool_use and choice.type != "tool",
        )


class MessageBody(CountBody):
    max_tokens: Annotated[int, Field(ge=0), WHOLE]

    def generation(self) -> Generation:
        # Agents ask for more than most models have room for, and Anthropic lets them.
        return self.make_generation(
            [self.chat()], self.max_tokens, ends_at_context=True, names_its_stop=True
        )
