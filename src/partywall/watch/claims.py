"""What a saved response says, in a form that ids, times and the cutting into chunks do not change.

A response may have been tampered with in any way, so nothing here assumes a shape.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from partywall.audit.reading import at, items
from partywall.gateway.openai.response_wording import ResponseWording
from partywall.gateway.openai.wording import ChatWording, TextWording
from partywall.gateway.wording import Wording
from partywall.gateway.workers_ai.run import RunWording
from partywall.runtimes.form import Json

_MESSAGE_TEXTS = ("content", "reasoning_content", "refusal")
_ITEM_TEXTS = {
    "response.output_text": "message",
    "response.reasoning_text": "reasoning",
    "response.function_call_arguments": "function_call",
}


@dataclass
class Claims:
    said: dict[str, list[Any]] = field(default_factory=dict)  # by the place of each thing said
    counts: set[tuple[int | None, ...]] = field(default_factory=set)

    def add(self, place: object, piece: Any) -> None:
        if piece:
            more = piece if isinstance(piece, str | list) else [piece]
            self.said.setdefault(repr(place), []).extend(more)

    def count(
        self, usage: Any, names: tuple[str, str] = ("prompt_tokens", "completion_tokens")
    ) -> None:
        if usage:
            self.counts.add(
                tuple(n if type(n := at(usage, name)) is int else None for name in names)
            )


def _of_completions(parts: list[Any]) -> Claims:
    claims = Claims()
    for part in parts:
        claims.count(at(part, "usage"))
        for choice in items(at(part, "choices")):
            index, message = at(choice, "index"), at(choice, "message") or at(choice, "delta")
            for name in _MESSAGE_TEXTS:
                claims.add((index, name), at(message, name))
            for name in ("text", "finish_reason"):
                claims.add((index, name), at(choice, name))
            if isinstance(logprobs := at(choice, "logprobs"), dict):
                for name, value in logprobs.items():
                    claims.add((index, "logprobs", name), value)
            for position, call in enumerate(items(at(message, "tool_calls"))):
                number = position if at(choice, "message") else at(call, "index")
                for name in ("name", "arguments"):
                    claims.add((index, number, name), at(call, "function", name))
    return claims


def _of_a_run(parts: list[Any]) -> Claims:
    claims = Claims()
    for part in parts:
        result = at(part, "result") or part
        claims.count(at(result, "usage"))
        for name in ("response", "reasoning", "tool_calls", "finish_reason"):
            claims.add(name, at(result, name))
    return claims


def _of_a_response(parts: list[Any]) -> Claims:
    claims, response = Claims(), at(parts[-1], "response") or parts[-1]
    claims.count(at(response, "usage"), ("input_tokens", "output_tokens"))
    claims.add("status", at(response, "status"))
    written = Claims()
    for index, item in enumerate(items(at(response, "output"))):
        claims.add((index, "name"), at(item, "name"))
        written.add((index, at(item, "type")), at(item, "arguments"))
        for content in items(at(item, "content")):
            written.add((index, at(item, "type")), at(content, "text"))
            claims.add((index, "logprobs"), at(content, "logprobs"))
    claims.said |= written.said
    # A stream says everything twice, and a reader may have believed either.
    streamed = Claims()
    for part in parts:
        if kind := _ITEM_TEXTS.get(str(at(part, "type")).removesuffix(".delta")):
            streamed.add((at(part, "output_index"), kind), at(part, "delta"))
    claims.add("pieces differ", len(parts) > 1 and streamed.said != written.said)
    return claims


class Api(NamedTuple):
    words: type[Wording[Any]]
    claims_in: Callable[[list[Any]], Claims]


def api_of(request: Json) -> Api:
    if "model" not in request:  # on Workers AI it is in the path
        return Api(RunWording, _of_a_run)
    if "input" in request:
        return Api(ResponseWording, _of_a_response)
    return Api(ChatWording if "messages" in request else TextWording, _of_completions)
