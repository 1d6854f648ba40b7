"""What a deployment has under way: the tasks that a quarantine ends, and all that a drain awaits.

A prompt may wait in any of several queues. Cancelling its task takes it out of all of them.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Uses:
    """Counts the requests and checks that need a runtime, so that it is not stopped under them."""

    def __init__(self) -> None:
        self.count = 0

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1

    def until_done(self, task: asyncio.Task[object]) -> None:
        """From now, and not only from the task's first step."""
        self.__enter__()
        task.add_done_callback(self.__exit__)


class WorkUnderWay:
    """The tasks that hold a tenant's prompt for one role of a model."""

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
