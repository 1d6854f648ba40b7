"""Supervisor owns a server's background tasks. One that dies is logged, counted and started again.

So a task must be safe to run again from its beginning. The console and the metrics show each death.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from partywall.errors import describe_without_content

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deaths:
    """How often the tasks of one name have died, and the latest time."""

    count: int
    cause: str
    time: float


class Supervisor:
    def __init__(self) -> None:
        self.deaths: dict[str, Deaths] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def start(
        self,
        name: str,
        work: Callable[[], Awaitable[object]],
        on_death: Callable[[str], object] = lambda cause: None,
    ) -> asyncio.Task[None]:
        """Runs `work` until it returns or is cancelled. `on_death` hears of a streak just once."""
        task = asyncio.create_task(self._supervise(name, work, on_death), name=name)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def stop(self) -> None:
        # A task may start another as it ends.
        while self._tasks:
            await cancel_and_wait(*self._tasks)

    async def _supervise(
        self, name: str, work: Callable[[], Awaitable[object]], on_death: Callable[[str], object]
    ) -> None:
        pause = _FIRST_PAUSE
        while True:
            began = time.monotonic()
            try:
                await work()
                return
            except Exception as error:
                cause = describe_without_content(error)
            if time.monotonic() - began > _LONGEST_PAUSE:
                pause = _FIRST_PAUSE
            before = self.deaths[name].count if name in self.deaths else 0
            self.deaths[name] = Deaths(before + 1, cause, time.time())
            _log.error("the task %r died, and starts again in %g seconds: %s", name, pause, cause)
            if pause == _FIRST_PAUSE:
                on_death(cause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


async def cancel_and_wait(*tasks: asyncio.Task[object]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)
