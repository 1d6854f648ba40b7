"""The body of a request to ai/run, and the rendering of its result."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field
from pydantic_core import from_json

from partywall.errors import RequestError
from partywall.gateway.apis.claims import ResponseClaims
from partywall.gateway.apis.completion_body import Body
from partywall.gateway.apis.fields import TokenCount
from partywall.gateway.apis.messages import Messages, plain_message
from partywall.gateway.apis.openai.shapes import error_body, usage_of
from partywall.gateway.apis.renderer import ResponseRenderer, receipt_of
from partywall.gateway.apis.thinking import Effort, ThinkingFields
from partywall.gateway.apis.tools import AnyToolChoice, ReplyFormat, Tools, make_output_format
from partywall.gateway.apis.workers_ai.envelope import enveloped, failure_envelope
from partywall.json_values import Json, at
from partywall.runtimes.events import Delta, ToolCall, Usage, join_deltas
from partywall.runtimes.job import Chat, Generation, Prompt

_IN_PIECES = ("response", "reasoning", "tool_calls", "finish_reason")


class RunBody(Body, ThinkingFields):
    prompt: Annotated[str, Field(min_length=1)] | None = None
    messages: Messages | None = None
    raw: bool = False
    max_tokens: TokenCount = 256
    temperature: float = Field(0.6, ge=0, le=5)
    tools: Tools = Field(default_factory=list)
    tool_choice: AnyToolChoice | None = None
    parallel_tool_calls: bool = True
    response_format: ReplyFormat | None = None
    reasoning_effort: Effort | None = None
    lora: str | None = None

    def generation(self) -> Generation:
        if self.lora is not None:
            raise RequestError("`lora` is not supported.", status=405, param="lora", code="no_lora")
        return self.make_generation([self._prompt()], self.max_tokens)

    def _prompt(self) -> Prompt:
        if (self.prompt is None) == (self.messages is None):
            raise RequestError("Give `prompt` or `messages`, and not both.", param="prompt")
        output_format = make_output_format(
            self.tools, self.tool_choice, self.parallel_tool_calls, self.response_format
        )
        effort = self.reasoning_effort
        options = self.template_options(effort)
        if not self.raw:
            messages = [message.plain() for message in self.messages or []]
            messages = messages or [plain_message("user", self.prompt or "")]
            return Chat(messages, output_format, effort, options)
        if self.prompt is None or output_format or effort or options:
            message = "`raw` needs a `prompt`, and cannot go with tools, a schema or thinking."
            raise RequestError(message, param="raw")
        return self.prompt


def _call(call: ToolCall) -> Json:
    try:
        return {"name": call.name, "arguments": from_json(call.arguments, cache_strings=False)}
    except ValueError:  # it was cut short
        return {"name": call.name, "arguments": call.arguments}


def _prose(delta: Delta) -> Json:
    return {"response": delta.text} | ({"reasoning": delta.reasoning} if delta.reasoning else {})


def _ending(delta: Delta, usage: Usage) -> Json:
    calls = list(map(_call, delta.calls))
    ending = {"tool_calls": calls, "finish_reason": delta.finish, "usage": usage_of(usage)}
    return ending | receipt_of(usage)


class RunRenderer(ResponseRenderer[RunBody]):
    id_prefix = "run-"

    def __init__(self, request_id: str, body: RunBody, generation: Generation) -> None:
        super().__init__(request_id, body, generation)
        self._held: list[Delta] = []  # a call's arguments are an object, so it is sent whole

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        (delta,) = choices
        # The SDK hands on only the result, so the receipt is in both places.
        return enveloped(_prose(delta) | _ending(delta, usage)) | receipt_of(usage)

    @staticmethod
    def as_sent(saved: Any) -> Any:
        return enveloped(saved) | {"receipt": at(saved, "receipt")}

    def chunks(self, delta: Delta) -> Iterable[Json]:
        if delta.calls or delta.finish:
            self._held.append(delta)
        return [_prose(delta)] if delta.text or delta.reasoning else []

    def last_chunks(self, usage: Usage) -> Iterable[Json]:
        return [{"response": "", **_ending(join_deltas(self._held), usage)}]

    def error_chunk(self, error: RequestError) -> Json:
        return failure_envelope(error)[1] | error_body(error)

    @staticmethod
    def claims_in(parts: list[Any]) -> ResponseClaims:
        claims = ResponseClaims()
        for part in parts:
            result = at(part, "result") or part
            claims.add("failed", at(part, "errors") or at(part, "success") is False)
            claims.add_fields(result, but=_IN_PIECES)
            for name in _IN_PIECES:
                claims.add(name, at(result, name))
        return claims
