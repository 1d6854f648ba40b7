"""TenantExecutor runs a tenant's slow work, such as tokenising, where it cannot hold up another's.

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
class _TenantState:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    paid_by: float = 0.0  # when the rest that it owes would end


class TenantExecutor:
    def __init__(self, share: float) -> None:
        self._share = share
        self._tenants: defaultdict[str, _TenantState] = defaultdict(_TenantState)
        self._threads = ThreadPoolExecutor(_THREADS, "tenant")

    async def run(self, tenant: str, work: Callable[[], Result], spent: float = 0) -> Result:
        """`spent` is for seconds that this work has already cost elsewhere."""
        state = self._tenants[tenant]

        def timed() -> Result:
            began = time.monotonic()
            before = time.thread_time()
            try:
                return work()
            finally:
                cost = spent + time.thread_time() - before
                state.paid_by = max(state.paid_by, began) + cost / self._share

        def ended(future: asyncio.Future[Result]) -> None:
            future.exception()  # left unread, it would be logged with its message
            state.lock.release()

        await state.lock.acquire()
        try:
            if (rest := state.paid_by - time.monotonic() - _BURST_SECONDS / self._share) > 0:
                await asyncio.sleep(rest)
            future = asyncio.get_running_loop().run_in_executor(self._threads, timed)
        except BaseException:
            state.lock.release()
            raise
        # The lock is held until the thread is done, even if the caller has left.
        future.add_done_callback(ended)
        await asyncio.wait([future])
        return future.result()
