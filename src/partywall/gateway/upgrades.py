"""Passes over an offer to change protocol, as Java's client makes for HTTP/2 by default.

The parser takes any offer as accepted, and so would lose the request's body. uvicorn then hands the
request on, as it does for a WebSocket. Here it goes to a fresh parser, without the offer.
"""

import sys

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class WithoutUpgrades(HttpToolsProtocol):
    _head_ends_at: int | None = None  # in the data that is being read, if that head has an offer

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        while self._head_ends_at is not None:
            data = self._head_without_the_offer() + data[self._head_ends_at :]
            self._head_ends_at = None
            self.parser = httptools.HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
            super().data_received(data)

    def _should_upgrade(self) -> bool:
        return any(name == b"upgrade" for name, _ in self.headers)

    def handle_websocket_upgrade(self) -> None:
        """uvicorn calls this as it handles the parser's exception, which has the offset."""
        offer = sys.exception()
        assert isinstance(offer, httptools.HttpParserUpgrade)
        (self._head_ends_at,) = offer.args

    def _head_without_the_offer(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])
