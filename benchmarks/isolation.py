"""The share of the engine's time that goes on wiping, and on checking who owns each page.

Both are too small to show between two runs, so each is timed where it happens.
"""

import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from harness.models import folder_of
from partywall.engine.host import usable_cores
from partywall.engine.model import Work
from partywall.engine.scheduler import Limits, Scheduler
from partywall.isolation.errors import IsolationError
from partywall.isolation.memory import PageMemory
from tests.support.engine import Recorded, domain_of, load, new_pool, random_tokens, run

seconds = Counter()


@contextmanager
def timing(what):
    began = time.perf_counter()
    yield
    seconds[what] += time.perf_counter() - began


class TimedMemory(PageMemory):
    is_rehearsal = False

    def wipe(self, page):
        with timing("wiping pages"):
            super().wipe(page)

    @contextmanager
    def borrow_scratch(self, size):
        if self.is_rehearsal:
            yield self.scratch
            return
        with super().borrow_scratch(size) as scratch:
            yield scratch
            began = time.perf_counter()
        seconds["wiping scratch"] += time.perf_counter() - began


class TimedModel:
    def __init__(self, model):
        self._model = model

    def step(self, memory, batch):
        """First with the very last page out of date, so that every check runs and nothing else."""
        *windows, last = (work.window for work in batch)
        stale = replace(last, generations=[*last.generations[:-1], 2**60])
        memory.is_rehearsal = True
        with timing("checking pages"), suppress(IsolationError):
            self._model.step(memory, [Work(window, 0) for window in (*windows, stale)])
        memory.is_rehearsal = False
        with timing("steps"):
            return self._model.step(memory, batch)


def main():
    """Sixteen tenants with 1,000 tokens each, whose every page is wiped in the end."""
    model = load(folder_of(), threads=usable_cores())
    pool = new_pool(model, 16 * 70, TimedMemory)
    pool.memory.scratch = np.zeros(2**23, np.float32)
    tenants = [f"t{number}" for number in range(16)]
    requests = [Recorded(model, domain_of(t), random_tokens(1000, t), 96) for t in tenants]
    run(Scheduler(TimedModel(model), pool, Limits()), *requests)
    list(map(pool.purge, tenants))
    steps = seconds.pop("steps")
    for what, taken in seconds.items():
        print(f"{what}: {taken / steps:.2%}")


if __name__ == "__main__":
    main()
