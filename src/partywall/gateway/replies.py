"""Sends an answer while watching the connection: when the caller leaves, the work is cancelled."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from partywall.errors import RequestError, describe_without_content

_log = logging.getLogger(__name__)


def for_caller(error: Exception) -> RequestError:
    """Only a RequestError's own words ever reach a caller."""
    if isinstance(error, RequestError):
        return error
    _log.error("a request failed: %s", describe_without_content(error))
    return RequestError("The server failed on this request.", status=503, code="internal_error")


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


async def while_connected(receive: Receive, respond: Coroutine[Any, Any, None]) -> None:
    async def cancel_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        responding.cancel()

    responding = asyncio.create_task(respond)
    watching = asyncio.create_task(cancel_on_disconnect())
    try:
        await responding
    except asyncio.CancelledError:
        if not watching.done():
            raise
    finally:
        watching.cancel()


class EventStream(Response):
    """Server-sent events. The status waits for the first, so that a refusal is an HTTP error."""

    def __init__(
        self, events: AsyncGenerator[bytes, None], word_error: Callable[[RequestError], bytes]
    ) -> None:
        self.init_headers({"content-type": "text/event-stream", "cache-control": "no-store"})
        self.status_code = 200
        # Tells nginx not to hold the stream back.
        self.headers["x-accel-buffering"] = "no"
        self._events = events
        self._word_error = word_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events) as events:
            first, last = await anext(events), b""
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            try:
                async for body in events:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            except Exception as error:
                last = self._word_error(for_caller(error))
        await send({"type": "http.response.body", "body": last})
