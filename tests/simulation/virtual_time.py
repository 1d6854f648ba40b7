"""An event loop that never waits: its clock jumps to whatever is due next. It has no threads."""

import asyncio
import itertools
import random
import secrets
import selectors
import time
from contextlib import contextmanager
from contextvars import ContextVar

import pytest

# For the calling task, a function that says until when its threads are stuck.
STALLED_UNTIL = ContextVar("stalled_until", default=lambda: 0)


class _Jumping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything is waiting for something else"
        self.now += timeout
        return []


class _OrderedTask(asyncio.Task):
    """A set of ordinary tasks goes by their addresses, which differ from run to run."""

    def __init__(self, loop, coroutine, **options):
        self._number = next(loop.task_numbers)
        super().__init__(coroutine, loop=loop, **options)

    def __hash__(self):
        return self._number


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, chance):
        super().__init__(clock := _Jumping())
        self._clock = clock
        self._chance = chance
        self._busy_until = {}
        self.wall_offset = 1.8e9
        self.task_numbers = itertools.count()
        self.set_task_factory(_OrderedTask)

    def time(self):
        return self._clock.now

    def run_in_executor(self, executor, work, *arguments):
        """Each executor keeps its order. As on a thread, work goes on if its caller leaves."""
        future = self.create_future()

        def run():
            try:
                result = work(*arguments)
            except Exception as error:
                if not future.done():
                    future.set_exception(error)
            else:
                if not future.done():
                    future.set_result(result)

        start = max(self.time(), STALLED_UNTIL.get()(), self._busy_until.get(executor, 0))
        due = start + self._chance.uniform(0.001, 0.01)
        if executor:
            self._busy_until[executor] = due
        self.call_at(due, run)
        return future


@contextmanager
def virtual_loop(chance):
    """The clocks and the sources of randomness follow it."""
    loop = VirtualLoop(chance)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", loop.time)
        patch.setattr(time, "time", lambda: loop.time() + loop.wall_offset)
        patch.setattr(secrets, "token_bytes", chance.randbytes)
        patch.setattr(random, "SystemRandom", lambda: chance)
        try:
            yield loop
        finally:
            loop.close()
