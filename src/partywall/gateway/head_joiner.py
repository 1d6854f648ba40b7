"""HeadJoiner sends one response's head together with the start of its body.

uvicorn writes them apart, which costs a second system call and wakes the client twice.
"""

import asyncio

_CONTINUE = b"HTTP/1.1 100 "


class HeadJoiner:
    """It has what uvicorn's cycle of one request uses of a transport."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._has_had_the_head = False
        self._head = b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.writelines([self._head, data])
            self._head = b""
        elif self._has_had_the_head or data.startswith(_CONTINUE):
            self._transport.write(data)
        else:
            self._has_had_the_head = True
            self._head = data
            asyncio.get_running_loop().call_soon(self._flush)  # the body may be slow, or absent

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        if self._head and not self._transport.is_closing():
            self._transport.write(self._head)
        self._head = b""
