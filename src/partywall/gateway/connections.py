"""Closes connections whose clients are silent, or too slow to send a head or to read a reply."""

import asyncio
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MOST_HEAD_BYTES = 64 * 2**10
_LOOKS_WITHIN_PATIENCE = 4


def impatient_protocol(seconds: float) -> type[asyncio.Protocol]:
    return type("Impatient", (_Watched,), {"patience": seconds})


class _Watched(HttpToolsProtocol):
    """uvicorn itself times only the silence after a reply. BodyReader times a body."""

    patience: ClassVar[float]

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes: int | None = 0  # None once a head is whole
        self._unsent = 0
        self._idle_looks = 0
        self._look_again()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MOST_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are larger than {MOST_HEAD_BYTES >> 10} KB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._head_bytes = None
        self._idle_looks = 0

    def _look_again(self) -> None:
        self._timer = self.loop.call_later(self.patience / _LOOKS_WITHIN_PATIENCE, self._look)

    def _look(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        answering = self.cycle and not self.cycle.response_complete
        resting = self.timeout_keep_alive_task and self._head_bytes is None
        stalled = unsent >= self._unsent if unsent else not (answering or resting)
        self._unsent = unsent
        self._idle_looks = (self._idle_looks + 1) * stalled
        if self._idle_looks > _LOOKS_WITHIN_PATIENCE:
            self.transport.abort()
        else:
            self._look_again()
