"""Reads another server's HTTP replies, within a limit and without quoting them."""

import os
import socket
from collections.abc import AsyncIterator

import aiohttp
from httpx2 import EventSource

from partywall.sse import events_in


class TooLargeError(Exception):
    """A reply went past its limit."""


async def read_whole(response: aiohttp.ClientResponse, limit: int) -> bytes:
    body = bytearray()
    while piece := await response.content.readany():
        body += piece
        if len(body) > limit:
            raise TooLargeError
    return bytes(body)


def read_events(response: aiohttp.ClientResponse, limit: int) -> EventSource:
    return events_in(_pieces(response, limit))


async def _pieces(response: aiohttp.ClientResponse, limit: int) -> AsyncIterator[bytes]:
    async for piece in response.content.iter_any():
        if (limit := limit - len(piece)) < 0:
            raise TooLargeError
        yield piece
    yield b"\n\n"  # some servers close a stream without the blank line that ends its last event


def describe_failure(error: Exception) -> str:
    """The client's own messages can quote what the server sent."""
    match error:
        case TooLargeError():
            return "a reply too large to read"
        case aiohttp.ClientConnectorCertificateError():
            return "its TLS certificate is not trusted"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed"
        case aiohttp.ClientConnectorError(os_error=socket.gaierror()):
            return "the host's name does not resolve"
        case aiohttp.ClientConnectorError(errno=int(number)):
            return os.strerror(number).lower()
        case aiohttp.ClientConnectorError():
            return "no connection could be made"
        case TimeoutError():
            return "the connection timed out"
        case aiohttp.ClientResponseError():
            return "the reply is not HTTP"
    return "the connection broke"
