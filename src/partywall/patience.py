"""A timeout for another party's answer, which does not run out while this process is paused.

After a long collection of garbage or a stolen core, `asyncio.timeout` fires before the answer can
be read, and a healthy store would be taken for one that hangs.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_TICKS = 10


@asynccontextmanager
async def patience(seconds: float) -> AsyncIterator[None]:
    """Raises TimeoutError. A pause of the event loop, however long, uses up one tick."""
    loop = asyncio.get_running_loop()

    async with asyncio.timeout(None) as limit:
        timer: asyncio.TimerHandle

        def tick(left: int) -> None:
            nonlocal timer
            if left:
                timer = loop.call_later(seconds / _TICKS, tick, left - 1)
            else:
                limit.reschedule(loop.time())

        tick(_TICKS)
        try:
            yield
        finally:
            timer.cancel()
