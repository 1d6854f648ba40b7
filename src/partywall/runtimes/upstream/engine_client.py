"""EngineClient owns the HTTP connections to one engine.

Whatever goes wrong becomes an EngineError in our own words, since the engine's may quote a prompt.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import Any, TypeVar
from weakref import WeakSet

import aiohttp
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json
from yarl import URL

from partywall import sse
from partywall.wire import TooLargeError, describe_failure, read_events, read_whole

Model = TypeVar("Model", bound=BaseModel)

_MOST_REPLY_BYTES = 512 * 2**20
_MOST_ERROR_BYTES = 4096
_FOR_HEALTH = aiohttp.ClientTimeout(total=15, sock_connect=3)
_FOR_QUESTIONS = aiohttp.ClientTimeout(total=30, sock_connect=3)
# A long prefill is silent, and so is the whole of a reply that is not streamed.
_FOR_COMPLETIONS = aiohttp.ClientTimeout(sock_connect=3, sock_read=1800)


class EngineError(Exception):
    """The message holds nothing that the engine said, and so is safe to log."""

    def __init__(self, message: str, status: int | None = None, said: bytes | str = "") -> None:
        super().__init__(message)
        self.status = status
        # The start of its reply, only ever to be matched against patterns.
        start = said[:_MOST_ERROR_BYTES]
        self.said = start if isinstance(start, str) else start.decode(errors="replace")

    @property
    def is_refusal(self) -> bool:
        return self.status in (400, 413, 422)


class ConnectionLostError(EngineError):
    def __init__(self, error: Exception, url: str | None = None) -> None:
        super().__init__(describe_failure(error))
        self.url = url
        self.timed_out = isinstance(error, TimeoutError)
        self.never_sent = isinstance(
            error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError | _GivenUpError
        )


class _GivenUpError(TimeoutError):
    pass


class EngineClient:
    def __init__(self, url: str, key: str | None, *, keep_alive: bool) -> None:
        self.url = url
        # A URL keeps the parts that aiohttp has worked out of it.
        self._url_of = cache(lambda path: URL(url) / path[1:])
        self._headers = {"content-type": "application/json", "user-agent": "partywall"}
        self._headers |= {"authorization": f"Bearer {key}"} if key else {}
        self._keep_alive = keep_alive
        self._client = self._new_session()
        self._responses: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self._given_up = False

    def _new_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # Engines close an idle connection after five seconds.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
            if self._keep_alive
            else aiohttp.TCPConnector(limit=0, force_close=True),
            # A cookie would carry state from one tenant's request to the next.
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["accept-encoding"],
        )

    async def close(self) -> None:
        await self._client.close()

    async def give_up(self) -> None:
        """Fails every exchange under way, and every new one until a check of health passes."""
        self._given_up = True
        waiting = self._client
        self._client = self._new_session()
        for response in list(self._responses):
            response.close()
        await waiting.close()

    async def check_health(self, path: str) -> None:
        async with self._exchange(path, None, _FOR_HEALTH, self._headers) as response:
            await read_whole(response, _MOST_REPLY_BYTES)
        self._given_up = False

    async def text(self, path: str, body: object = None) -> str:
        async with self._exchange(path, body, _FOR_QUESTIONS, self._headers) as response:
            return (await read_whole(response, _MOST_REPLY_BYTES)).decode(errors="replace")

    async def json(self, path: str, body: object = None) -> Any:
        try:
            return from_json(await self.text(path, body), cache_strings=False)
        except ValueError:
            raise EngineError(f"{path} did not answer in JSON") from None

    async def slow_json(
        self, path: str, body: object, model: type[Model], rank: int | None = None
    ) -> Model:
        """For a question that makes the engine read a whole prompt."""
        async with self._exchange(path, body, _FOR_COMPLETIONS, self._pinned(rank)) as response:
            data = await read_whole(response, _MOST_REPLY_BYTES)
        try:
            return model.model_validate_json(data)
        except ValidationError:
            raise EngineError(f"the reply from {path} is malformed") from None

    async def optional_json(self, path: str, body: object = None) -> Any:
        """None if the engine is there and does not offer this."""
        try:
            return await self.json(path, body)
        except ConnectionLostError:
            raise
        except EngineError:
            return None

    async def answers_without_a_key(self, path: str, body: object = None) -> bool:
        """Whether the route gets as far as looking at the request."""
        headers = {"content-type": "application/json"}
        try:
            async with self._exchange(path, body, _FOR_QUESTIONS, headers):
                return True
        except EngineError as error:
            return error.is_refusal

    async def documents(
        self, path: str, body: object, rank: int | None = None
    ) -> AsyncGenerator[bytes | str, None]:
        """The events of a stream, or else the one body. Closing this hangs up on the engine."""
        async with self._exchange(path, body, _FOR_COMPLETIONS, self._pinned(rank)) as response:
            if response.content_type != sse.CONTENT_TYPE:
                yield await read_whole(response, _MOST_REPLY_BYTES)
                return
            async for event in read_events(response, _MOST_REPLY_BYTES):
                if event.data.strip() not in ("", sse.END_OF_STREAM):
                    yield event.data

    def _pinned(self, rank: int | None) -> dict[str, str]:
        if rank is None:
            return self._headers
        return self._headers | {"x-data-parallel-rank": str(rank)}

    @asynccontextmanager
    async def _exchange(
        self, path: str, body: object, limits: aiohttp.ClientTimeout, headers: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._given_up and limits is not _FOR_HEALTH:
            raise ConnectionLostError(_GivenUpError(), self.url)
        try:
            # A connection whose reply was not read to its end is closed, and never used again.
            async with self._client.request(
                "GET" if body is None else "POST",
                self._url_of(path),
                data=None if body is None else to_json(body),
                headers=headers,
                timeout=limits,
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    said = await response.content.read(_MOST_ERROR_BYTES)
                    failure = f"{path} answered HTTP {response.status}"
                    raise EngineError(failure, response.status, said)
                self._responses.add(response)
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionLostError(error, self.url) from None
        except TooLargeError as error:
            raise EngineError(describe_failure(error)) from None
