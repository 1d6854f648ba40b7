"""Handoff runs one request on a split: one worker reads the prompt, and another replies.

The gateway sends the salt to each of them itself. A decode worker cannot tell that rows which it
never received are someone else's, so nothing that it says is passed on until the prefill worker
has said that it read the whole prompt.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Protocol

from pydantic_core import from_json

from partywall.json_values import Json, at, count
from partywall.runtimes.events import Usage
from partywall.runtimes.lengths import MOST_MISCOUNT, is_far_short
from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.engines.engine_adapter import EngineAdapter, EngineFacts
from partywall.runtimes.upstream.merging import merged

Document = bytes | str


class Half(Protocol):
    """One of the two workers."""

    @property
    def adapter(self) -> EngineAdapter: ...
    @property
    def facts(self) -> EngineFacts: ...
    @property
    def rank(self) -> int | None: ...

    def documents(self, route: str, body: Json) -> AsyncGenerator[Document, None]: ...


class Handoff:
    def __init__(self, prefill: Half, decode: Half, route: str, prompt_tokens: int = 0) -> None:
        self._prefill = prefill
        self._decode = decode
        self._route = route
        self._prompt_tokens = prompt_tokens
        self._reply: object = None  # the prefill worker's, or the part of it that has the usage

    async def documents(
        self, body: Json, only_for_decode: Json | None = None
    ) -> AsyncGenerator[Document, None]:
        """The decode worker's. Either's failure hangs up on the other, which would wait for it."""
        adapter = self._prefill.adapter
        sent = adapter.for_prefill(body, self._prefill.facts, self._prefill.rank)
        streams = [self._prefilling(sent)]
        if not adapter.hands_off_at_once:
            async for _ in streams.pop():
                pass
        body = adapter.for_decode(body, sent, self._reply) | (only_for_decode or {})
        is_prefilled = not streams
        held = []
        async with aclosing(merged([*streams, self._decode.documents(self._route, body)])) as both:
            async for document in both:
                if document is None:
                    is_prefilled = True
                else:
                    held.append(document)
                    if not is_prefilled:
                        _unless_an_error(document, "decode")
                while is_prefilled and held:
                    yield held.pop(0)

    def usage_of_both(self, decoded: Usage) -> Usage:
        if abs(decoded.prompt_tokens - self._tokens_read) > MOST_MISCOUNT:
            counts = f"{self._tokens_read} tokens, and its decode worker {decoded.prompt_tokens}"
            raise EngineError(f"its prefill worker read {counts}")
        if not self._decode.adapter.counts_handoffs_as_hits:
            return decoded
        hits = count(at(self._reply, "usage", "prompt_tokens_details", "cached_tokens"))
        return replace(decoded, cached_tokens=hits)

    @property
    def _tokens_read(self) -> int:
        return count(at(self._reply, "usage", "prompt_tokens")) or 0

    async def _prefilling(self, body: Json) -> AsyncGenerator[Document | None, None]:
        """Yields None, once it has succeeded."""
        async with aclosing(self._prefill.documents(self._route, body)) as documents:
            async for document in documents:
                if at(reply := _unless_an_error(document, "prefill"), "usage"):
                    self._reply = reply
        if not (read := self._tokens_read) or is_far_short(read, self._prompt_tokens):
            raise EngineError(f"its prefill worker read only {read} tokens")
        yield None


def _unless_an_error(document: Document, role: str) -> object:
    try:
        reply = from_json(document, cache_strings=False)
    except ValueError:
        raise EngineError(f"its {role} worker's reply is malformed") from None
    if at(reply, "error") or at(reply, "object") == "error":
        status = count(at(reply, "error", "code") or at(reply, "code"))
        raise EngineError(f"its {role} worker's reply is an error", status, document)
    return reply
