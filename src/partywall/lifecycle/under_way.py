"""WorkUnderWay knows the tasks that hold a tenant's prompt for one deployment, and can end them.

A prompt may wait in any of several queues. Cancelling its task takes it out of all of them.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class WorkUnderWay:
    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[object], bool] = {}  # with whether `end_all` cancelled it

    @contextmanager
    def including_this_task(self, error: Callable[[], Exception]) -> Iterator[None]:
        """After `end_all`, whatever the block is waiting for raises `error()`."""
        task = asyncio.current_task()
        assert task is not None
        self._tasks[task] = False
        try:
            yield
        except asyncio.CancelledError:
            if self._tasks[task] and task.cancelling() == 1:
                raise error() from None
            raise
        finally:
            if self._tasks.pop(task):
                task.uncancel()

    def end_all(self) -> None:
        for task, cancelled in self._tasks.items():
            # The running task might leave its block before the cancellation reached it.
            if not cancelled and task is not asyncio.current_task():
                self._tasks[task] = task.cancel()
