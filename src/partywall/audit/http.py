"""Carries calls to the URLs given. It follows no redirect, uses no proxy and retries nothing."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime

import aiohttp
from yarl import URL

from partywall import sse
from partywall.audit.calls import CHAT, Account, Call, Reply
from partywall.audit.reply_fields import absorb, parse
from partywall.errors import SetupError
from partywall.wire import TooLargeError, describe_failure, read_events, read_whole

_MOST_REPLY_BYTES = 16 * 2**20
_SECONDS_TO_CONNECT = 20


def parse_base_url(text: str) -> URL:
    try:
        url = URL(text.strip())
    except ValueError as error:
        raise SetupError(f"--base-url is not a URL: {error}") from error
    if url.scheme not in ("http", "https") or not url.host:
        raise SetupError("--base-url must start with http:// or https://, and name a host")
    if url.user or url.password:
        raise SetupError("--base-url must hold no credentials; the two keys are all that is sent")
    path = url.raw_path.rstrip("/").removesuffix(f"/{CHAT}")
    return url.with_path(path, encoded=True, keep_query=True)


class HttpTransport:
    def __init__(
        self,
        bases: Mapping[Account, URL],
        clients: Mapping[Account, aiohttp.ClientSession],
        timeout: float,
    ) -> None:
        self._bases = bases
        self._clients = clients
        self._timeout = timeout

    async def send(self, call: Call) -> Reply:
        reply = Reply()
        began = time.perf_counter()
        try:
            async with asyncio.timeout(call.leave_after_seconds or self._timeout):
                await self._exchange(call, reply)
        except (aiohttp.ClientError, TooLargeError) as error:
            reply.failure = describe_failure(error)
        except TimeoutError:
            reply.left_early = call.leave_after_seconds is not None
            reply.failure = None if reply.left_early else f"no reply in {self._timeout:g} seconds"
        reply.seconds = time.perf_counter() - began
        return reply

    async def _exchange(self, call: Call, reply: Reply) -> None:
        async with self._clients[call.account].request(
            "GET" if call.body is None else "POST",
            _url(self._bases[call.account], call.path),
            json=call.body,
            headers=call.headers,
            allow_redirects=False,
        ) as response:
            reply.status = response.status
            reply.strings += [response.reason or "", *response.headers.values()]
            reply.retry_after = _seconds_in(response.headers.get("retry-after", ""))
            if response.content_type != sse.CONTENT_TYPE:
                data = await read_whole(response, _MOST_REPLY_BYTES)
                reply.document = parse(data)
                absorb(reply, reply.document or data.decode(errors="replace"))
                return
            pieces = 0
            async for event in read_events(response, _MOST_REPLY_BYTES):
                pieces += absorb(reply, parse(event.data) or event.data)
                if pieces == call.leave_after_pieces:
                    reply.left_early = True
                    response.close()
                    return


def _url(base: URL, path: str) -> URL:
    path, _, query = path.partition("?")
    start = base.raw_path.rstrip("/")
    whole = start.removesuffix("/v1") + path if path.startswith("/") else f"{start}/{path}"
    return base.with_path(whole, encoded=True, keep_query=True).extend_query(query)


@asynccontextmanager
async def connect(
    bases: Mapping[Account, URL],
    keys: Mapping[Account, str],
    patience: float,
    headers: Mapping[str, str] | None = None,
) -> AsyncIterator[HttpTransport]:
    """Each account has its own connections and no cookies, so that we carry nothing across."""
    common = {"user-agent": "partywall-audit", **(headers or {})}
    async with AsyncExitStack() as stack:
        clients = {
            account: await stack.enter_async_context(
                aiohttp.ClientSession(
                    headers={"authorization": f"Bearer {key}", **common},
                    cookie_jar=aiohttp.DummyCookieJar(),
                    # Shorter than servers keep a connection, so that none closes under a request.
                    connector=aiohttp.TCPConnector(keepalive_timeout=3),
                    timeout=aiohttp.ClientTimeout(sock_connect=_SECONDS_TO_CONNECT),
                )
            )
            for account, key in keys.items()
        }
        yield HttpTransport(bases, clients, patience)


def _seconds_in(retry_after: str) -> float | None:
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None
