"""Renders a job as OpenAI's chat and text completion objects, whole or in chunks."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, TypeVar

from partywall.errors import RequestError
from partywall.gateway.apis.claims import ResponseClaims
from partywall.gateway.apis.openai.completion_bodies import ChatBody, OpenAiBody, TextBody
from partywall.gateway.apis.openai.shapes import error_body, logprobs_of, token_text, usage_of
from partywall.gateway.apis.renderer import ResponseRenderer, new_id, receipt_of
from partywall.json_values import Json, at, items
from partywall.runtimes.events import Candidate, Delta, TokenLogprobs, ToolCall, Usage
from partywall.runtimes.job import Generation

_MESSAGE_TEXTS = ("content", "refusal")
_REASONING = ("reasoning_content", "reasoning")  # clients know one name or the other
_IN_PIECES = (*_MESSAGE_TEXTS, *_REASONING, "text", "finish_reason", "logprobs", "function")

SomeBody = TypeVar("SomeBody", bound=OpenAiBody)


class _CompletionRenderer(ResponseRenderer[SomeBody]):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request_id: str, body: SomeBody, generation: Generation) -> None:
        super().__init__(request_id, body, generation)
        self._head = {"id": self.id, "created": self.created, "model": body.model}
        self._head |= {"store": False} if body.store else {}
        self._chunk_head = {**self._head, "object": self.chunk_object}
        self._scored = generation.sampling.top_logprobs is not None
        self._unfinished = generation.choice_count
        self._held: list[Json] = []
        self._begun: set[int] = set()
        self._characters: Counter[int] = Counter()

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        return {
            **self._head,
            "object": self.whole_object,
            "choices": list(map(self._whole_choice, choices)),
            "usage": usage_of(usage),
            **receipt_of(usage),
        }

    def chunks(self, delta: Delta) -> Iterable[Json]:
        chunks = list(map(self._chunk, self._chunk_choices(delta)))
        self._unfinished -= delta.finish is not None
        if self._unfinished:
            return chunks
        self._held = chunks  # they wait for the receipt
        return []

    def last_chunks(self, usage: Usage) -> Iterable[Json]:
        chunks = list(self._held)
        if self.body.stream_options.include_usage:
            chunks.append({**self._chunk_head, "choices": [], "usage": usage_of(usage)})
        chunks[-1] |= receipt_of(usage)
        return chunks

    def error_chunk(self, error: RequestError) -> Json:
        return error_body(error)

    @staticmethod
    def claims_in(parts: list[Any]) -> ResponseClaims:
        claims = ResponseClaims()
        first, second = (ResponseClaims() for _ in _REASONING)
        for part in parts:
            claims.add_fields(part, but=_IN_PIECES)
            for choice in items(at(part, "choices")):
                index = at(choice, "index")
                message = at(choice, "message") or at(choice, "delta")
                for name in _MESSAGE_TEXTS:
                    claims.add((index, name), at(message, name))
                for name, under_it in zip(_REASONING, (first, second), strict=True):
                    under_it.add((index, "reasoning"), at(message, name))
                for name in ("text", "finish_reason"):
                    claims.add((index, name), at(choice, name))
                if isinstance(logprobs := at(choice, "logprobs"), dict):
                    for name, value in logprobs.items():
                        claims.add((index, "logprobs", name), value)
                for position, call in enumerate(items(at(message, "tool_calls"))):
                    number = position if at(choice, "message") else at(call, "index")
                    for name in ("name", "arguments"):
                        claims.add((index, number, name), at(call, "function", name))
        # A saved reply may have only one of the names. With both, a reader may believe either.
        claims.said |= first.said or second.said
        claims.add("names differ", bool(first.said and second.said) and first.said != second.said)
        return claims

    def _chunk(self, choice: Json) -> Json:
        chunk: Json = {**self._chunk_head, "choices": [choice]}
        if self.body.stream_options.include_obfuscation:
            said = choice.get("delta") or choice.get("text")
            chunk["obfuscation"] = self.padding_for(said, choice["logprobs"])
        return chunk

    @abstractmethod
    def _whole_choice(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, delta: Delta) -> Iterator[Json]: ...


def _call(piece: ToolCall) -> Json:
    if not piece.name:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": new_id("call_"), "type": "function", "function": function}


class ChatRenderer(_CompletionRenderer[ChatBody]):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _whole_choice(self, delta: Delta) -> Json:
        said = self._said(delta, list(map(_call, delta.calls)))
        return {
            "index": delta.index,
            "message": {"role": "assistant", **said, "refusal": None},
            "logprobs": self._logprobs_of(delta),
            "finish_reason": delta.finish,
        }

    def _chunk_choices(self, delta: Delta) -> Iterator[Json]:
        plain = {"index": delta.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            yield {**plain, "delta": {"role": "assistant", "content": ""}}
        if delta.text or delta.reasoning or delta.logprobs:
            yield {**plain, "delta": self._said(delta, []), "logprobs": self._logprobs_of(delta)}
        # One to a chunk: some clients cannot join two pieces of a call that come together.
        for piece in delta.calls:
            yield {**plain, "delta": {"tool_calls": [{"index": piece.number, **_call(piece)}]}}
        if delta.finish:
            yield {**plain, "finish_reason": delta.finish}

    def _said(self, delta: Delta, calls: list[Json]) -> Json:
        said: Json = {"content": None if calls and not delta.text else delta.text}
        if delta.reasoning and self.body.include_reasoning:
            said |= dict.fromkeys(_REASONING, delta.reasoning)
        if calls:
            said["tool_calls"] = calls
        return said

    def _logprobs_of(self, delta: Delta) -> Json | None:
        return {"content": logprobs_of(delta), "refusal": None} if self._scored else None


class TextRenderer(_CompletionRenderer[TextBody]):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _whole_choice(self, delta: Delta) -> Json:
        return {
            "index": delta.index,
            "text": delta.text,
            "logprobs": self._logprobs_of(delta) if self._scored else None,
            "finish_reason": delta.finish,
        }

    def _chunk_choices(self, delta: Delta) -> Iterator[Json]:
        if delta.text or delta.logprobs or delta.finish:
            yield self._whole_choice(delta)

    def _logprobs_of(self, delta: Delta) -> Json:
        offsets = []
        for token in delta.logprobs:
            offsets.append(self._characters[delta.index])
            # Every byte of UTF-8 starts a character, but for those of the form 10xxxxxx.
            self._characters[delta.index] += sum(byte >> 6 != 2 for byte in token.spelling)
        return {
            "tokens": [token_text(token.spelling) for token in delta.logprobs],
            "token_logprobs": [token.logprob for token in delta.logprobs],
            "top_logprobs": list(map(_alternatives, delta.logprobs)),
            "text_offset": offsets,
        }


def _alternatives(token: TokenLogprobs) -> dict[str, float] | None:
    """The most likely tokens, and the one that was chosen."""
    if token.logprob is None:
        return None
    candidates = [*token.top, Candidate(token.spelling, token.logprob)]
    return {token_text(spelling): logprob for spelling, logprob in candidates}
