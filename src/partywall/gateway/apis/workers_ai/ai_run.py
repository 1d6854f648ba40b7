"""The body of a request to ai/run, and the rendering of its result."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field

from partywall.engine.sampling_params import MODEL_DEFAULTS
from partywall.errors import RequestError
from partywall.gateway.apis.chat_options import ChatOptions
from partywall.gateway.apis.claims import ResponseClaims
from partywall.gateway.apis.completion_body import Body
from partywall.gateway.apis.fields import Fields, TokenCount
from partywall.gateway.apis.messages import Messages, plain_message
from partywall.gateway.apis.openai.shapes import usage_of
from partywall.gateway.apis.renderer import (
    ResponseRenderer,
    arguments_of,
    new_id,
    receipt_of,
)
from partywall.gateway.apis.workers_ai.envelope import enveloped, failure_in_a_stream
from partywall.json_values import Json, at, items
from partywall.runtimes.events import Delta, ToolCall, Usage, join_deltas
from partywall.runtimes.job import Generation

_IN_PIECES = ("reasoning", "finish_reason")


class RunFields(Fields):
    """What ai/run takes in either of its shapes."""

    prompt: Annotated[str, Field(min_length=1)] | None = None
    lora: str | None = None

    def check_beside(self, messages: object) -> None:
        if self.lora is not None:
            raise RequestError("`lora` is not supported.", status=405, param="lora", code="no_lora")
        if (self.prompt is None) == (messages is None):
            raise RequestError("Give `prompt` or `messages`, and not both.", param="prompt")


class RunBody(Body, ChatOptions, RunFields):
    messages: Messages | None = None
    raw: bool = False
    max_tokens: TokenCount = 256
    temperature: float = Field(0.6, ge=0, le=5)

    left_to_the_model = MODEL_DEFAULTS - {"temperature"}
    synonyms = {"max_completion_tokens": "max_tokens"}
    harmless = frozenset({"model", "stream_options"})
    refused = dict.fromkeys(["n", "logprobs"], "use /v1/chat/completions under the same account")

    def generation(self) -> Generation:
        self.check_beside(self.messages)
        messages = [message.plain() for message in self.messages or []]
        chat = self.chat(messages or [plain_message("user", self.prompt or "")])
        if not self.raw:
            return self.make_generation([chat], self.max_tokens)
        if self.prompt is None or chat.output_format.tools or chat.effort or chat.template_options:
            message = "`raw` needs a `prompt`, and cannot go with tools or thinking."
            raise RequestError(message, param="raw")
        return self.make_generation([self.prompt], self.max_tokens, text_format=chat.output_format)


def _call(call: ToolCall) -> Json:
    # Clients tell calls apart by their index.
    head = {"index": call.number, "id": new_id("call_")}
    return head | {"name": call.name, "arguments": arguments_of(call.arguments)}


def _prose(delta: Delta) -> Json:
    return {"response": delta.text} | ({"reasoning": delta.reasoning} if delta.reasoning else {})


def _ending(delta: Delta, usage: Usage) -> Json:
    calls = list(map(_call, delta.calls))
    ending = {"tool_calls": calls, "finish_reason": delta.finish, "usage": usage_of(usage)}
    return ending | receipt_of(usage)


def _as_json(response: Any) -> Any:
    """In JSON mode, a reply that is a whole object or list comes parsed."""
    parsed = arguments_of(response) if isinstance(response, str) else response
    return parsed if isinstance(parsed, dict | list) else response


def response_of(delta: Delta, generation: Generation) -> Any:
    return _as_json(delta.text) if generation.output_format.schema else delta.text


class RunRenderer(ResponseRenderer[RunBody]):
    id_prefix = "run-"

    def __init__(self, request_id: str, body: RunBody, generation: Generation) -> None:
        super().__init__(request_id, body, generation)
        self._held: list[Delta] = []  # a call's arguments are an object, so it is sent whole

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        (delta,) = choices
        result = _prose(delta) | _ending(delta, usage)
        result["response"] = response_of(delta, self.generation)
        # The SDK hands on only the result, so the receipt is in both places.
        return enveloped(result) | receipt_of(usage)

    @staticmethod
    def as_sent(saved: Any) -> Any:
        return enveloped(saved) | {"receipt": at(saved, "receipt")}

    def chunks(self, delta: Delta) -> Iterable[Json]:
        if delta.calls or delta.finish:
            self._held.append(delta)
        if not (delta.text or delta.reasoning):
            return []
        prose = _prose(delta)
        return [prose | {"p": self.padding_for(prose)}]

    def last_chunks(self, usage: Usage) -> Iterable[Json]:
        return [{"response": "", **_ending(join_deltas(self._held), usage)}]

    def error_chunk(self, error: RequestError) -> Json:
        return failure_in_a_stream(error)

    @staticmethod
    def claims_in(parts: list[Any]) -> ResponseClaims:
        claims = ResponseClaims()
        for part in parts:
            result = at(part, "result") or part
            claims.add("failed", at(part, "errors") or at(part, "success") is False)
            claims.add_fields(result, but=(*_IN_PIECES, "response", "tool_calls"))
            for name in _IN_PIECES:
                claims.add(name, at(result, name))
            # Servers have given JSON both as text and parsed, and calls with no index.
            said = at(result, "response")
            parsed = _as_json(said) if len(parts) == 1 else said
            claims.add("response", said if isinstance(parsed, str) else repr(parsed))
            for number, call in enumerate(items(at(result, "tool_calls"))):
                is_call = isinstance(call, dict)
                claims.add("calls", {"index": number, **call, "id": None} if is_call else [call])
        return claims
