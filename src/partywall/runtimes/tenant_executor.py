"""TenantExecutor runs a tenant's slow work, such as tokenising, where it cannot hold up another's.

Each tenant has one thread at a time. Past a first burst it rests, so as to keep to a share of one
core: a thread alone would still take the interpreter's lock, and a core, from everyone else. All
the tenants that are in debt, or have brought something large, have one such share between them.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from partywall.engine.schema_sandbox import sandbox_time

Result = TypeVar("Result")

_THREADS = 32
_BURST_SECONDS = 0.5
_LIGHT_SECONDS = 0.004
_SECONDS_OF_DEBT_ALONE = 0.05


@dataclass(slots=True)
class _TenantState:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    paid_by: float = 0.0  # when the rest that it owes would end


class TenantExecutor:
    def __init__(self, share: float) -> None:
        self._share = share
        self._tenants: defaultdict[str, _TenantState] = defaultdict(_TenantState)
        self._heavy = _TenantState()
        self._threads = ThreadPoolExecutor(_THREADS, "tenant")

    async def run(self, tenant: str, work: Callable[[], Result], spent: float = 0) -> Result:
        """`spent` is for seconds that this work has already cost elsewhere."""
        own = self._tenants[tenant]
        payers: list[_TenantState] = []

        def timed() -> Result:
            began = time.monotonic()
            before = time.thread_time() + sandbox_time()
            try:
                return work()
            finally:
                cost = spent + time.thread_time() + sandbox_time() - before
                for payer in payers:
                    payer.paid_by = max(payer.paid_by, began) + cost / self._share

        def release() -> None:
            for payer in payers:
                payer.lock.release()

        def ended(future: asyncio.Future[Result]) -> None:
            future.exception()  # left unread, it would be logged with its message
            release()

        async def wait_as(payer: _TenantState) -> None:
            await payer.lock.acquire()
            payers.append(payer)
            if (excess := self._debt_of(payer) - _BURST_SECONDS) > 0:
                await asyncio.sleep(excess / self._share)

        try:
            await wait_as(own)
            if spent > _LIGHT_SECONDS or self._debt_of(own) > _SECONDS_OF_DEBT_ALONE:
                await wait_as(self._heavy)
            future = asyncio.get_running_loop().run_in_executor(self._threads, timed)
        except BaseException:
            release()
            raise
        # The locks are held until the thread is done, even if the caller has left.
        future.add_done_callback(ended)
        await asyncio.wait([future])
        return future.result()

    def _debt_of(self, payer: _TenantState) -> float:
        """In seconds of work."""
        return (payer.paid_by - time.monotonic()) * self._share
