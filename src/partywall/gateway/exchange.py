"""Exchange is one HTTP request, and the connection on which its answer goes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

# A key in the scope of a request whose API key was accepted.
AUTHENTICATED = "partywall.authenticated"


@dataclass(frozen=True, slots=True)
class Exchange:
    request: Request
    send: Send
    request_id: str  # ours: one that a caller chose could be another's too
    key: str | None = field(repr=False)

    @asynccontextmanager
    async def until_disconnect(self) -> AsyncIterator[None]:
        """If the caller leaves, cancels what is inside and raises ClientDisconnect.

        Every wait in a tenant's line belongs inside this, or callers who have left pile up there.
        The body must have been read already.
        """

        async def expire_on_disconnect() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass
            scope.reschedule(0)

        # A timeout is asyncio's way to cancel one block, and not the task around it.
        scope = asyncio.timeout(None)
        try:
            async with scope:
                watcher = asyncio.create_task(expire_on_disconnect())
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            if scope.expired():
                raise ClientDisconnect from None
            raise
