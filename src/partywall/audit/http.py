"""Carries calls to the URLs given. It heeds no redirect or proxy variable, and never retries."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus

import aiohttp
from yarl import URL

from partywall import sse
from partywall.audit.calls import BEARER, Account, Call, Reply
from partywall.audit.reply_fields import parse
from partywall.audit.wire_formats.openai_format import OpenAiFormat
from partywall.audit.wire_formats.wire_format import WireFormat, WireRequest
from partywall.wire import TooLargeError, describe_failure, read_events, read_whole

_MOST_REPLY_BYTES = 16 * 2**20
_SECONDS_TO_CONNECT = 20


class HttpTransport:
    def __init__(
        self,
        bases: Mapping[Account, URL],
        keys: Mapping[Account, str],
        clients: Mapping[Account, aiohttp.ClientSession],
        timeout: float,
        wire_format: WireFormat,
    ) -> None:
        self._bases = bases
        self._keys = keys
        self._clients = clients
        self._timeout = timeout
        self._format = wire_format

    async def send(self, call: Call) -> Reply:
        request = self._format.request(self._bases[call.account], call)
        if request is None:
            return Reply(HTTPStatus.METHOD_NOT_ALLOWED, was_sent=False)
        reply = Reply()
        began = time.perf_counter()
        try:
            async with asyncio.timeout(call.leave_after_seconds or self._timeout):
                await self._exchange(call, request, reply)
        except aiohttp.ClientHttpProxyError as error:
            reply.failure = f"the proxy refuses to connect to it (HTTP {error.status})"
        except aiohttp.ClientProxyConnectionError as error:
            reply.failure = f"the proxy does not answer ({describe_failure(error)})"
        except (aiohttp.ClientError, TooLargeError) as error:
            reply.failure = describe_failure(error)
        except TimeoutError:
            reply.left_early = call.leave_after_seconds is not None
            reply.failure = None if reply.left_early else f"no reply in {self._timeout:g} seconds"
        reply.seconds = time.perf_counter() - began
        return reply

    async def _exchange(self, call: Call, request: WireRequest, reply: Reply) -> None:
        # The key is not among the client's own headers, which a proxy's CONNECT would carry too.
        key = self._keys[call.account]
        credential = {call.key_header: f"Bearer {key}" if call.key_header == BEARER else key}
        async with self._clients[call.account].request(
            "GET" if request.body is None else "POST",
            request.url,
            json=request.body,
            headers={**credential, **request.headers, **call.headers},
            allow_redirects=False,
        ) as response:
            reply.status = response.status
            reply.strings += [response.reason or "", *response.headers.values()]
            reply.retry_after = _seconds_in(response.headers.get("retry-after", ""))
            if response.content_type != sse.CONTENT_TYPE:
                data = await read_whole(response, _MOST_REPLY_BYTES)
                reply.document = parse(data)
                self._format.absorb(reply, reply.document or data.decode(errors="replace"))
                return
            pieces = 0
            async for event in read_events(response, _MOST_REPLY_BYTES):
                pieces += self._format.absorb(reply, parse(event.data) or event.data)
                if pieces == call.leave_after_pieces:
                    reply.left_early = True
                    response.close()
                    return


@asynccontextmanager
async def connect(
    bases: Mapping[Account, URL],
    keys: Mapping[Account, str],
    patience: float,
    headers: Mapping[str, str] | None = None,
    *,
    wire_format: WireFormat | None = None,
    proxy: URL | None = None,
) -> AsyncIterator[HttpTransport]:
    """Each account has its own connections and no cookies, so that we carry nothing across."""
    async with AsyncExitStack() as stack:
        clients = {
            account: await stack.enter_async_context(
                aiohttp.ClientSession(
                    headers={"user-agent": "partywall-audit", **(headers or {})},
                    cookie_jar=aiohttp.DummyCookieJar(),
                    # Shorter than servers keep a connection, so that none closes under a request.
                    connector=aiohttp.TCPConnector(keepalive_timeout=3),
                    timeout=aiohttp.ClientTimeout(sock_connect=_SECONDS_TO_CONNECT),
                    proxy=proxy,
                )
            )
            for account in keys
        }
        yield HttpTransport(bases, keys, clients, patience, wire_format or OpenAiFormat())


def _seconds_in(retry_after: str) -> float | None:
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None
