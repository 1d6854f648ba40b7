"""Renders a job as one of Anthropic's messages, and as the events that build one up."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from partywall.errors import RequestError
from partywall.gateway.apis.anthropic.blocks import signature_for
from partywall.gateway.apis.anthropic.error_shape import anthropic_error
from partywall.gateway.apis.anthropic.message_body import CountBody, MessageBody
from partywall.gateway.apis.claims import ResponseClaims
from partywall.gateway.apis.renderer import (
    ResponseRenderer,
    arguments_of,
    new_id,
    receipt_of,
)
from partywall.json_values import Json, at, items
from partywall.runtimes.events import Delta, Usage
from partywall.runtimes.job import Generation

# By a block's type: that of its deltas, and the field of those that has the piece.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_SAID = ("type", "name", "text", "thinking", "signature", "partial_json")
# How a prompt's tokens divide depends on the cache, so only their sum can be computed again.
_INPUTS = ("input_tokens", "cache_read_input_tokens")


@dataclass
class _Block:
    index: int
    start: Json
    pieces: list[str] = field(default_factory=list, repr=False)

    @property
    def kind(self) -> str:
        return str(self.start["type"])


class MessageRenderer(ResponseRenderer[MessageBody]):
    """Clients expect a block to stop before the next starts, but engines may interleave calls.

    So a call that begins while another is unfinished waits, and is sent at the end.
    """

    id_prefix = "msg_"
    end_of_stream = b""
    names_events = True

    def __init__(self, request_id: str, body: MessageBody, generation: Generation) -> None:
        super().__init__(request_id, body, generation)
        self._omits_thoughts = body.thinking is not None and body.thinking.display == "omitted"
        self._blocks: list[_Block] = []  # the last is open
        self._calls: dict[int, _Block] = {}
        self._waiting: dict[int, tuple[str, list[str]]] = {}
        self._last: Delta | None = None

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        list(self.chunks(choices[0]))
        last = list(self.last_chunks(usage))[-2]
        content = list(map(self._finished, self._blocks))
        ending = {"content": content, **last["delta"], "usage": last["usage"]}
        return self._message() | ending | receipt_of(usage)

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if self._last is None:
            yield {"type": "message_start", "message": self._message()}
        self._last = delta
        for kind, text in (("thinking", delta.reasoning), ("text", delta.text)):
            if text:
                if not self._blocks or self._blocks[-1].kind != kind:
                    signed = {"signature": ""} if kind == "thinking" else {}
                    yield from self._start({"type": kind, kind: "", **signed})
                yield from self._extend(self._blocks[-1], text)
        for number, name, arguments in delta.calls:
            if name and self._is_within_a_call():
                self._waiting[number] = (name, [])
            if number in self._waiting:
                self._waiting[number][1].append(arguments)
            else:
                yield from self._write_call(number, name, arguments)

    def last_chunks(self, usage: Usage) -> Iterator[Json]:
        for number, (name, pieces) in self._waiting.items():
            yield from self._write_call(number, name, "".join(pieces))
        yield from self._stop()
        yield {"type": "message_delta", "delta": self._ending(usage), "usage": _usage(usage)}
        yield {"type": "message_stop", **receipt_of(usage)}

    def error_chunk(self, error: RequestError) -> Json:
        return anthropic_error(error)

    @staticmethod
    def claims_in(parts: list[Any]) -> ResponseClaims:
        claims = ResponseClaims()
        for part in parts:
            kind = at(part, "type")
            if str(kind).startswith("content_block_"):
                inner = at(part, "content_block") or at(part, "delta")
                for name in _SAID[kind == "content_block_delta" :]:
                    claims.add((at(part, "index"), name), at(inner, name))
                continue
            claims.add_fields(part, ("content", *_INPUTS), "" if kind == "message" else str(kind))
            counts = [at(part, "usage", name) for name in _INPUTS]
            claims.add("prompt", sum(one for one in counts if type(one) is int))
            for index, block in enumerate(items(at(part, "content"))):
                for name in (*_SAID, "input"):
                    claims.add((index, name), at(block, name))
        return claims

    def _message(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.body.model}
        unknown = {"stop_reason": None, "stop_sequence": None, "usage": _usage(Usage())}
        return head | {"content": [], **unknown}

    def _is_within_a_call(self) -> bool:
        if self._waiting or not (self._blocks and self._blocks[-1].kind == "tool_use"):
            return bool(self._waiting)
        return isinstance(arguments_of("".join(self._blocks[-1].pieces)), str)

    def _write_call(self, number: int, name: str, arguments: str) -> Iterator[Json]:
        if name:
            use = {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}
            yield from self._start(use)
            self._calls[number] = self._blocks[-1]
        if arguments:
            yield from self._extend(self._calls[number], arguments)

    def _start(self, start: Json) -> Iterator[Json]:
        yield from self._stop()
        block = _Block(len(self._blocks), start)
        self._blocks.append(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": start}

    def _extend(self, block: _Block, piece: str) -> Iterator[Json]:
        block.pieces.append(piece)
        if not (block.kind == "thinking" and self._omits_thoughts):
            yield self._delta_event(block, *_DELTAS[block.kind], piece)

    def _stop(self) -> Iterator[Json]:
        for block in self._blocks[-1:]:
            if block.kind == "thinking":
                signature = self._finished(block)["signature"]
                yield self._delta_event(block, "signature_delta", "signature", signature)
            yield {"type": "content_block_stop", "index": block.index}

    def _delta_event(self, block: _Block, kind: str, name: str, piece: str) -> Json:
        head = {"type": "content_block_delta", "index": block.index}
        return head | {"delta": {"type": kind, name: piece}, "obfuscation": self.padding_for(piece)}

    def _finished(self, block: _Block) -> Json:
        text = "".join(block.pieces)
        if block.kind == "tool_use":
            return block.start | {"input": _input_in(text)}
        if block.kind == "text":
            return block.start | {"text": text}
        shown, omitted = ("", text) if self._omits_thoughts else (text, "")
        return block.start | {"thinking": shown, "signature": signature_for(omitted)}

    def _ending(self, usage: Usage) -> Json:
        last = self._last or Delta(0)
        if last.finish == "length":
            is_full = usage.completion_tokens < self.body.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif last.finish == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if last.stop else "end_turn"
        stop = last.stop if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}


def _input_in(arguments: str) -> Json:
    """Of a call that was cut short, as much as the SDKs make of its stream."""
    with suppress(ValueError):
        parsed = from_json(arguments, allow_partial=True, allow_inf_nan=False, cache_strings=False)
        if isinstance(parsed, dict):
            return parsed
    return {}


def _usage(usage: Usage) -> Json:
    """Here `input_tokens` leaves out those that came from the cache."""
    cached = usage.cached_tokens or 0
    return {
        "input_tokens": usage.prompt_tokens - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


class CountRenderer(ResponseRenderer[CountBody]):
    """A count is never streamed."""

    id_prefix = "count_"

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        return {"input_tokens": usage.counted_tokens, **receipt_of(usage)}

    def chunks(self, delta: Delta) -> Iterable[Json]:
        return []

    def last_chunks(self, usage: Usage) -> Iterable[Json]:
        return [self.whole([], usage)]

    def error_chunk(self, error: RequestError) -> Json:
        return anthropic_error(error)

    @staticmethod
    def claims_in(parts: list[Any]) -> ResponseClaims:
        claims = ResponseClaims()
        claims.add_fields(parts, but=())
        return claims
