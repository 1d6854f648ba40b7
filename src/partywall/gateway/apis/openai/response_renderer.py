"""Renders a job as an object of the Responses API, and as the events that build one up."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from partywall.errors import RequestError
from partywall.gateway.apis.claims import ResponseClaims
from partywall.gateway.apis.openai.response_body import ResponseBody
from partywall.gateway.apis.openai.shapes import error_body, logprobs_of
from partywall.gateway.apis.renderer import (
    ResponseRenderer,
    arguments_of,
    new_id,
    receipt_of,
)
from partywall.gateway.apis.tools import name_within
from partywall.json_values import Json, at, items
from partywall.runtimes.events import Delta, Usage
from partywall.runtimes.job import Generation

_CUSTOM = "custom_tool_call"
_PREFIXES = {"reasoning": "rs_", "message": "msg_", "function_call": "fc_", _CUSTOM: "ctc_"}
_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    _CUSTOM: "custom_tool_call_input",
}
_KINDS_BY_EVENT = {f"response.{event}": kind for kind, event in _EVENTS.items()}


@dataclass
class _OutputItem:
    kind: str
    index: int
    names: Json = field(default_factory=dict)  # of its tool, and of that one's namespace
    status: str = "in_progress"
    id: str = field(init=False)
    call_id: str = field(default_factory=lambda: new_id("call_"))
    pieces: list[str] = field(default_factory=list, repr=False)
    logprobs: list[Json] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        self.id = new_id(_PREFIXES[self.kind])

    @property
    def is_call(self) -> bool:
        return bool(self.names)

    @property
    def place(self) -> Json:
        place: Json = {"item_id": self.id, "output_index": self.index}
        return place if self.is_call else place | {"content_index": 0}

    def part(self) -> Json:
        part = {"type": _EVENTS[self.kind], "text": "".join(self.pieces)}
        extras = {"annotations": [], "logprobs": list(self.logprobs)}
        return part | extras if self.kind == "message" else part

    def passed(self) -> Json:
        """To its tool."""
        text = "".join(self.pieces)
        if self.kind != _CUSTOM:
            return {"arguments": text}
        inner = at(arguments_of(text), "input")
        return {"input": inner if isinstance(inner, str) else text}

    def described(self) -> Json:
        head = {"id": self.id, "type": self.kind, "status": self.status}
        if self.is_call:
            return head | {"call_id": self.call_id, **self.names, **self.passed()}
        content = [] if self.status == "in_progress" else [self.part()]
        extras: Json = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return head | extras | {"content": content}


class ResponsesRenderer(ResponseRenderer[ResponseBody]):
    id_prefix = "resp_"
    end_of_stream = b""
    names_events = True

    def __init__(self, request_id: str, body: ResponseBody, generation: Generation) -> None:
        super().__init__(request_id, body, generation)
        self._numbers = itertools.count()
        self._begun = False
        self._status = "completed"
        self._items: list[_OutputItem] = []
        self._prose: _OutputItem | None = None  # the reasoning or message that is open
        self._calls: dict[int, _OutputItem] = {}
        self._tools = {name_within(one.namespace, one.name): one for one in body.callable_tools()}
        self._unplaced: list[Json] = []  # logprobs of text that is still held back

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        list(self.chunks(choices[0]))
        response: Json = list(self.last_chunks(usage))[-1]["response"]
        return response

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            for kind in ("created", "in_progress"):
                yield self._event(kind, response=self._response("in_progress"))
        self._unplaced += logprobs_of(delta)
        for kind, text in (("reasoning", delta.reasoning), ("message", delta.text)):
            if text:
                yield from self._write(kind, text)
        for number, name, arguments in delta.calls:
            if name:
                yield from self._close_prose()
                yield from self._open_call(name)
                self._calls[number] = self._items[-1]
            if (call := self._calls[number]).kind == _CUSTOM:
                call.pieces.append(arguments)  # its text is inside JSON, so it is sent whole
            elif arguments:
                yield self._extend(call, arguments)
        if delta.finish == "length":
            self._status = "incomplete"

    def last_chunks(self, usage: Usage) -> Iterable[Json]:
        if not self._items or (self._unplaced and self._prose and self._prose.kind == "message"):
            yield from self._write("message", "")
        for item in self._items:
            if item.status == "in_progress":
                yield from self._close(
                    item, self._status if item is self._items[-1] else "completed"
                )
        response = self._response(self._status) | {"usage": _usage(usage), **receipt_of(usage)}
        yield self._event(self._status, response=response, **receipt_of(usage))

    def error_chunk(self, error: RequestError) -> Json:
        # The SDK raises only on a top-level `error`. Other clients read the flat fields.
        body = error_body(error)
        return {**body["error"], **body, "type": "error", "sequence_number": next(self._numbers)}

    @staticmethod
    def claims_in(parts: list[Any]) -> ResponseClaims:
        claims = ResponseClaims()
        response = at(parts[-1], "response") or parts[-1]
        for part in parts:
            event = str(at(part, "type") or "")
            if event.endswith(".delta"):
                claims.add_fields(part, ("delta", "logprobs", "sequence_number"), event)
            else:
                claims.add_fields(part, ("sequence_number",), event)
        claims.add("status", at(response, "status"))
        written = ResponseClaims()
        for index, item in enumerate(items(at(response, "output"))):
            claims.add((index, "name"), at(item, "name"))
            written.add((index, at(item, "type")), at(item, "arguments") or at(item, "input"))
            for content in items(at(item, "content")):
                written.add((index, at(item, "type")), at(content, "text"))
                claims.add((index, "logprobs"), at(content, "logprobs"))
        claims.said |= written.said
        # A stream says everything twice, and a reader may have believed either.
        streamed = ResponseClaims()
        for part in parts:
            if kind := _KINDS_BY_EVENT.get(str(at(part, "type")).removesuffix(".delta")):
                streamed.add((at(part, "output_index"), kind), at(part, "delta"))
        claims.add("pieces differ", len(parts) > 1 and streamed.said != written.said)
        return claims

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _write(self, kind: str, text: str) -> Iterator[Json]:
        if self._prose is None or self._prose.kind != kind:
            yield from self._close_prose()
            yield from self._open(kind)
            self._prose = self._items[-1]
        yield self._extend(self._prose, text)

    def _open_call(self, name: str) -> Iterator[Json]:
        if (tool := self._tools.get(name)) is None:  # an upstream model may make one up
            return self._open("function_call", name=name)
        within = {"namespace": tool.namespace} if tool.namespace else {}
        kind = _CUSTOM if tool.type == "custom" else "function_call"
        return self._open(kind, name=tool.name, **within)

    def _open(self, kind: str, **names: str) -> Iterator[Json]:
        item = _OutputItem(kind, len(self._items), names)
        self._items.append(item)
        yield self._event("output_item.added", output_index=item.index, item=item.described())
        if not item.is_call:
            yield self._event("content_part.added", **item.place, part=item.part())

    def _extend(self, item: _OutputItem, text: str) -> Json:
        item.pieces.append(text)
        return self._delta(item, text)

    def _delta(self, item: _OutputItem, text: str) -> Json:
        event = self._event(f"{_EVENTS[item.kind]}.delta", **item.place, delta=text)
        if item.kind == "message":
            event["logprobs"] = self._unplaced
            self._unplaced = []
            item.logprobs += event["logprobs"]
        if self.body.stream_options.include_obfuscation:
            event["obfuscation"] = self.padding_for(text, event.get("logprobs"))
        return event

    def _close_prose(self) -> Iterator[Json]:
        if prose := self._prose:
            self._prose = None
            yield from self._close(prose, "completed")

    def _close(self, item: _OutputItem, status: str) -> Iterator[Json]:
        item.status = status
        done = f"{_EVENTS[item.kind]}.done"
        text = "".join(item.pieces)
        if item.kind == _CUSTOM:
            yield self._delta(item, item.passed()["input"])
        if item.is_call:
            yield self._event(done, **item.place, name=item.names["name"], **item.passed())
        else:
            yield self._event(done, **item.place, text=text, logprobs=item.logprobs)
            yield self._event("content_part.done", **item.place, part=item.part())
        yield self._event("output_item.done", output_index=item.index, item=item.described())

    def _response(self, status: str) -> Json:
        body = self.body
        cut = {"reason": "max_output_tokens"}
        echoed = {"model", "instructions", "max_output_tokens", "parallel_tool_calls", "metadata"}
        echoed |= {"temperature", "top_p"}
        reply_format = body.text.format and body.text.format.model_dump(
            by_alias=True, exclude_unset=True
        )
        return body.model_dump(include=echoed) | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "status": status,
            "error": None,
            "incomplete_details": cut if status == "incomplete" else None,
            "output": [item.described() for item in self._items],
            "store": False,
            "truncation": "disabled",
            "tools": [tool.echoed() for tool in body.tools if tool.is_served],
            "tool_choice": self._tool_choice(),
            "text": {"format": reply_format or {"type": "text"}},
            "usage": None,
        }

    def _tool_choice(self) -> object:
        choice = self.body.tool_choice
        if choice is None or choice.tools is None:
            return choice.mode if choice else "auto"
        named = [{"type": one.type, "name": one.name} for one in choice.tools if one.is_served]
        allowed = {"type": choice.type, "mode": choice.mode, "tools": named}
        return named[0] if choice.type == "function" else allowed


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens or 0,
            "cache_write_tokens": 0,
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }
