"""Closes connections whose clients are silent, or too slow to send a head or to read a reply.

Each holds a file descriptor. When those run short, idle connections make room for new ones, and the
first to go are those that have never shown a key.
"""

import asyncio
import json
import resource
from collections import OrderedDict
from typing import Any, ClassVar, cast

from partywall.errors import RequestError
from partywall.gateway.apis.openai.shapes import error_body
from partywall.gateway.exchange import ARRIVED, AUTHENTICATED
from partywall.gateway.head_joiner import HeadJoiner
from partywall.gateway.upgrades import WithoutUpgrades

MOST_HEAD_BYTES = 64 * 2**10
MOST_KEYLESS = 2048
_LOOKS_WITHIN_PATIENCE = 4
_BAD_REQUEST = (
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\nconnection: close\r\n\r\n%s"
)


def impatient_protocol(seconds: float) -> type[asyncio.Protocol]:
    shared = {"patience": seconds, "keyless": OrderedDict(), "keyed": OrderedDict()}
    return type("Impatient", (_Watched,), shared)


class _Watched(WithoutUpgrades):
    """uvicorn itself times only the silence after a reply. BodyReader times a body."""

    patience: ClassVar[float]
    # Connections that may be closed to make room, the longest idle first.
    keyless: ClassVar["OrderedDict[_Watched, None]"]
    keyed: ClassVar["OrderedDict[_Watched, None]"]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes: int | None = 0  # None once a head is whole
        self._lost: asyncio.Future[None] = self.loop.create_future()
        self._unsent = 0
        self._idle_looks = 0
        self._has_shown_a_key = False
        self._make_room()
        self.keyless[self] = None
        self._look_again()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._lost.set_result(None)
        self.keyless.pop(self, None)
        self.keyed.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MOST_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are larger than {MOST_HEAD_BYTES >> 10} KB.")

    def send_400_response(self, msg: str) -> None:
        """In JSON, as every other error is."""
        body = json.dumps(error_body(RequestError(msg, code="invalid_http"))).encode()
        self.transport.write(_BAD_REQUEST % (len(body), body))
        self.transport.close()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self.cycle and self.cycle.transport is self.transport:
            self.cycle.transport = cast(asyncio.Transport, HeadJoiner(self.transport))
        self._head_bytes = None
        self._idle_looks = 0
        self.keyed.pop(self, None)
        if self in self.keyless:
            self.keyless.move_to_end(self)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if not self.flow.read_paused:  # or else the loss of the connection would go unseen
            cast(Any, self.scope)[ARRIVED] = self._lost

    def on_response_complete(self) -> None:
        if self._shows_a_key() and not (self.pipeline or self.transport.is_closing()):
            self.keyless.pop(self, None)
            self.keyed[self] = None
        super().on_response_complete()

    def _shows_a_key(self) -> bool:
        scope: Any = self.scope or {}
        self._has_shown_a_key |= AUTHENTICATED in scope
        return self._has_shown_a_key

    def _make_room(self) -> None:
        # The other half is for connections to engines, and for files.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
        while self.keyless and (len(self.connections) > most or len(self.keyless) >= MOST_KEYLESS):
            oldest, _ = self.keyless.popitem(last=False)
            if not oldest._shows_a_key():  # or else its first request is under way
                oldest.transport.abort()
                return
        if self.keyed and len(self.connections) > most:
            self.keyed.popitem(last=False)[0].transport.close()

    def _look_again(self) -> None:
        self._timer = self.loop.call_later(self.patience / _LOOKS_WITHIN_PATIENCE, self._look)

    def _look(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        answering = self.cycle and not self.cycle.response_complete
        resting = self.timeout_keep_alive_task and self._head_bytes is None and self._shows_a_key()
        stalled = unsent >= self._unsent if unsent else not (answering or resting)
        self._unsent = unsent
        self._idle_looks = (self._idle_looks + 1) * stalled
        if self._idle_looks > _LOOKS_WITHIN_PATIENCE:
            self.transport.abort()
        else:
            self._look_again()
