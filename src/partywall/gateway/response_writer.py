"""ResponseWriter owns the sending of one job's response, whole or as server-sent events.

A stream's status line waits for its first chunk, so that an early failure is a plain HTTP error.
Proxies end a silent connection, so a stream that has long been silent sends a comment, even then.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from partywall import sse
from partywall.gateway.apis.renderer import ResponseRenderer
from partywall.gateway.exchange import Exchange
from partywall.gateway.outcome import Outcome, for_caller
from partywall.json_values import Json
from partywall.receipts import ReceiptSigner
from partywall.runtimes.events import Delta

SECONDS_OF_SILENCE = 10.0

_POOLED_BYTES_INLINE = 2**14  # of vectors. Writing and signing this many takes 5 ms
_COMMENT = b": keep-alive\n\n"
_JSON = (b"content-type", b"application/json")
_STREAM_HEADERS = [
    (b"content-type", sse.CONTENT_TYPE.encode()),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # tells nginx not to hold the stream back
]


def json_response(value: object, status: int = 200, **options: Any) -> Response:
    return Response(to_json(value), status, media_type="application/json", **options)


class ResponseWriter:
    def __init__(
        self,
        renderer: ResponseRenderer[Any],
        exchange: Exchange,
        signer: ReceiptSigner,
        in_its_turn: Callable[[Callable[[], bytes]], Awaitable[bytes]],
        *,
        is_live: bool,
    ) -> None:
        """Unless it `is_live`, even a stream is sent only by `finish`. It must be closed."""
        self._is_live = is_live
        self._renderer = renderer
        self._exchange = exchange
        self._signer = signer
        self._in_its_turn = in_its_turn  # of the tenant's, off the event loop
        self._begun = False
        self._has_told_of_loosening = False
        self._loop = asyncio.get_running_loop()
        self._last_sent = self._loop.time()
        self._is_sending = False
        self._timer: asyncio.TimerHandle | None = None
        self._comment: asyncio.Task[None] | None = None
        if renderer.generation.stream:
            self._watch_the_silence()

    def close(self) -> None:
        for waiting in (self._timer, self._comment):
            if waiting:
                waiting.cancel()

    async def write(self, delta: Delta) -> None:
        if delta.looseness and not self._has_told_of_loosening:
            self._has_told_of_loosening = True
            params = self._renderer.generation.output_format.loose_params()
            self._exchange.pass_over(", ".join(params))
        if self._is_live and (data := self._framed(self._renderer.chunks(delta))):
            await self._send_events(data, more=True)

    async def finish(self, outcome: Outcome) -> None:
        """Raises the outcome's error, unless a stream has begun and must end with it."""
        renderer = self._renderer
        if self._timer:
            self._timer.cancel()
        try:
            if outcome.error:
                raise outcome.error
            if outcome.ending == "finished":
                await self._send_the_rest(outcome)
        except Exception as error:
            if not (self._begun or self._comment):
                raise
            last = renderer.framed(renderer.error_chunk(for_caller(error)))
            await self._send_events(last, more=False)

    async def _send_the_rest(self, outcome: Outcome) -> None:
        renderer = self._renderer
        unsent = [] if self._is_live else list(outcome.reply.choices.values())
        receipt = self._signer.receipt
        receipt |= outcome.usage.receipt or {}
        receipt |= {"protection": outcome.protection, "time": int(time.time())}
        usage = replace(outcome.usage, receipt=receipt)
        if renderer.generation.stream:
            pieces = [self._framed(renderer.chunks(delta)) for delta in unsent]
            pieces.append(self._framed(renderer.last_chunks(usage)))
            await self._send_events(b"".join(pieces) + renderer.end_of_stream, more=False)
            return

        def render() -> bytes:
            return to_json(self._signer.show(renderer.whole(unsent, usage)))

        is_large = sum(len(delta.pooled) for delta in unsent) > _POOLED_BYTES_INLINE
        body = await self._in_its_turn(render) if is_large else render()
        await self._send_head([_JSON, (b"content-length", b"%d" % len(body))])
        await self._exchange.send({"type": "http.response.body", "body": body})

    def _framed(self, chunks: Iterable[Json]) -> bytes:
        return b"".join(map(self._renderer.framed, map(self._signer.show, chunks)))

    def _watch_the_silence(self) -> None:
        now = self._loop.time()
        if now >= self._last_sent + SECONDS_OF_SILENCE:
            self._last_sent = now
            if not self._is_sending:
                self._comment = self._loop.create_task(self._send(_COMMENT, more=True))
        due = self._last_sent + SECONDS_OF_SILENCE
        self._timer = self._loop.call_at(due, self._watch_the_silence)

    async def _send_events(self, data: bytes, *, more: bool) -> None:
        if self._comment:
            await asyncio.wait([self._comment])  # it may still be sending the head
            self._comment = None
        await self._send(data, more=more)

    async def _send(self, data: bytes, *, more: bool) -> None:
        self._is_sending = True
        try:
            if not self._begun:
                await self._send_head(_STREAM_HEADERS)
                self._begun = True
            message = {"type": "http.response.body", "body": data, "more_body": more}
            await self._exchange.send(message)
        finally:
            self._is_sending = False
            self._last_sent = self._loop.time()

    def _send_head(self, headers: list[tuple[bytes, bytes]]) -> Awaitable[None]:
        own = self._exchange.headers.items()
        headers = [*headers, *((name.encode(), value.encode()) for name, value in own)]
        start = {"type": "http.response.start", "status": 200, "headers": headers}
        return self._exchange.send(start)
