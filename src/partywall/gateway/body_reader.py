"""BodyReader receives a request's body and has its API parse it, at no cost to other tenants.

It limits a body's size and slowness, the memory that requests hold, for each tenant and in all,
and the share of a core that parsing takes.
"""

import asyncio
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

from starlette.requests import ClientDisconnect, Request

from partywall.errors import RequestError
from partywall.gateway import footprint
from partywall.gateway.apis.api_adapter import CompletionEndpoint
from partywall.gateway.apis.request_body import RequestBody
from partywall.gateway.apis.validation import decode_json, ignored_in, parse_body
from partywall.gateway.exchange import ARRIVED, Exchange
from partywall.gateway.tenant_cache import Caller
from partywall.receipts import hash_of_request
from partywall.runtimes.in_flight import InFlight, Take
from partywall.runtimes.job import Generation
from partywall.runtimes.tenant_executor import TenantExecutor

MOST_BODY_BYTES = 8 * 2**20

_SLOWEST_BYTES_A_SECOND = 8192
# Parsing this much takes less time than handing it to a thread.
_BYTES_INLINE = 2**14
_SECONDS_TO_RECEIVE_A_BYTE = 4e-9
_SHARE_OF_A_CORE = 0.1


class ParsedRequest(NamedTuple):
    body: RequestBody
    generation: Generation
    sha256: str  # for its receipt
    ignored: str


class BodyReader:
    def __init__(self, client_timeout: float) -> None:
        self._timeout = client_timeout
        self._bytes = InFlight(
            footprint.MOST_BYTES_PER_TENANT, "bytes of requests", footprint.MOST_BYTES_IN_ALL
        )
        self._executor = TenantExecutor(_SHARE_OF_A_CORE)

    def counting(self, caller: Caller) -> AbstractContextManager[Take]:
        """The bytes count against the tenant until this is left."""
        return self._bytes.counting(caller.tenant.name)

    async def parse(
        self, endpoint: CompletionEndpoint, exchange: Exchange, caller: Caller, take: Take
    ) -> ParsedRequest:
        data = await self._receive(exchange.request, take)
        weigh = partial(footprint.of_parsing, data)
        parse = partial(_parse, data, endpoint.body)
        if len(data) <= _BYTES_INLINE:
            take(weigh())
            parsed = parse()
        else:
            spent = len(data) * _SECONDS_TO_RECEIVE_A_BYTE
            with exchange.until_disconnect():
                take(await self._executor.run(caller.tenant.name, weigh, spent))
                parsed = await self._executor.run(caller.tenant.name, parse)
        take(footprint.of_choices(parsed.generation, len(data)))
        return parsed

    async def _receive(self, request: Request, take: Take) -> bytes:
        _refuse_if_too_large(int(request.headers.get("content-length", 0)))
        if request.headers.get("content-encoding", "identity") != "identity":
            raise RequestError("A compressed body is not supported; leave out Content-Encoding.")
        body = bytearray()
        now = asyncio.get_running_loop().time
        deadline = now() + self._timeout
        try:
            # A small body comes with its head, and a timer would cost more than reading it.
            limit = nullcontext() if ARRIVED in request.scope else asyncio.timeout_at(deadline)
            async with limit as timeout:
                while (message := await request.receive())["type"] == "http.request":
                    piece = message.get("body", b"")
                    take(len(piece))
                    body += piece
                    _refuse_if_too_large(len(body))
                    if not message.get("more_body"):
                        return bytes(body).removeprefix(b"\xef\xbb\xbf")
                    earned = len(piece) / _SLOWEST_BYTES_A_SECOND
                    deadline = min(now() + self._timeout, deadline + earned)
                    if timeout:
                        timeout.reschedule(deadline)
        except TimeoutError:
            reason = "The body came too slowly."
            raise RequestError(reason, status=408, code="request_timeout") from None
        raise ClientDisconnect


def _refuse_if_too_large(size: int) -> None:
    if size > MOST_BODY_BYTES:
        message = f"The body is larger than {MOST_BODY_BYTES >> 20} MB."
        raise RequestError(message, status=413, code="body_too_large")


def _parse(data: bytes, kind: type[RequestBody]) -> ParsedRequest:
    value = decode_json(data)
    sha256 = hash_of_request(value.sent)
    body = parse_body(value.usable, kind)
    return ParsedRequest(body, body.generation(), sha256, ignored_in(body))
