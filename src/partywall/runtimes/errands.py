"""Errands runs a tenant's slow work, such as tokenising, where it cannot hold up another's.

Each tenant has one thread at a time. Past a first burst it rests, so as to keep to a share of one
core: a thread alone would still take the interpreter's lock, and a core, from everyone else.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

Result = TypeVar("Result")

_THREADS = 32
_BURST_SECONDS = 0.5


@dataclass(slots=True)
class _Line:
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    paid_by: float = 0.0  # when the rest that it owes would end


class Errands:
    def __init__(self, share: float) -> None:
        self._share = share
        self._lines: defaultdict[str, _Line] = defaultdict(_Line)
        self._threads = ThreadPoolExecutor(_THREADS, "errand")

    async def run(self, tenant: str, work: Callable[[], Result], spent: float = 0) -> Result:
        """`spent` is for seconds that this work has already cost elsewhere."""
        line = self._lines[tenant]

        def timed() -> Result:
            began, before = time.monotonic(), time.thread_time()
            try:
                return work()
            finally:
                cost = spent + time.thread_time() - before
                line.paid_by = max(line.paid_by, began) + cost / self._share

        def ended(future: asyncio.Future[Result]) -> None:
            future.exception()  # left unread, it would be logged with its message
            line.turn.release()

        await line.turn.acquire()
        try:
            if (rest := line.paid_by - time.monotonic() - _BURST_SECONDS / self._share) > 0:
                await asyncio.sleep(rest)
            future = asyncio.get_running_loop().run_in_executor(self._threads, timed)
        except BaseException:
            line.turn.release()
            raise
        # The turn lasts until the thread is done, even if the caller has left.
        future.add_done_callback(ended)
        await asyncio.wait([future])
        return future.result()
