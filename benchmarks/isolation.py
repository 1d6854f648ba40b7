"""The share of the engine's time that goes to wiping and to checking who owns pages and logits.

Neither can be switched off, so each is timed where it runs. The pool is so small that a page is
wiped for each one that is written.
"""

import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from benchmarks.loads import random_prompt
from harness.models import folder_of
from partywall.engine.cpu_backend import CpuBackend
from partywall.engine.families import read_model_spec
from partywall.engine.host import choose_kernels, usable_cores
from partywall.isolation.domain import passing_domain
from partywall.isolation.layout import pages_for
from partywall.isolation.lease import Chunk, Lease
from partywall.isolation.logits import split_logits
from partywall.isolation.memory import PageMemory
from partywall.isolation.pool import PagePool
from partywall.isolation.violations import IsolationError

PAGES = "Wiping pages"
SCRATCH = "Wiping scratch"
CHECKS = "Checks"
STEPS = "Steps"
# Streams, and for each the tokens in and out.
LOADS = {"Prefill, 512 tokens": (1, 512, 0), "Decode, one stream": (1, 16, 64)}
LOADS["32 streams"] = 32, 128, 64
STEP_TOKENS = 256
ROUNDS = 3
seconds = Counter()


@contextmanager
def timed(part):
    began = time.perf_counter()
    try:
        yield
    finally:
        seconds[part] += time.perf_counter() - began


class TimedMemory(PageMemory):
    def wipe(self, page):
        with timed(PAGES):
            super().wipe(page)

    @contextmanager
    def borrow_scratch(self, size):
        with super().borrow_scratch(size) as scratch:
            yield scratch
            began = time.perf_counter()
        seconds[SCRATCH] += time.perf_counter() - began


def seconds_to_refuse(model, memory, batch, place):
    """The checks come before any arithmetic, so a stale page stops a step just where it is met."""
    windows = [window for window, _ in batch]
    incarnations = list(windows[place].incarnations)
    incarnations[place] += 1
    windows[place] = replace(windows[place], incarnations=incarnations)
    doomed = [Chunk(window, 0) for window in windows]
    unwiped = Unwiped(memory)
    began = time.perf_counter()
    try:
        model.run(unwiped, doomed)
    except IsolationError:
        return time.perf_counter() - began
    raise RuntimeError("a stale page was not refused")


def step(model, memory, leases, count, logit_rows):
    with timed(CHECKS):
        batch = [Chunk(lease.window(count), logit_rows) for lease in leases]
    # From the first page to the last. The very first refusal only warms the path of an exception.
    _, late, early = (seconds_to_refuse(model, memory, batch, place) for place in (0, -1, 0))
    seconds[CHECKS] += late - early
    with timed(STEPS):
        rows = model.run(memory, batch)
    with timed(CHECKS):
        for lease, logits in zip(leases, split_logits(batch, rows), strict=True):
            lease.commit()
            logits.read(lease._domain, lease._tokens, lease.written - len(logits))


class Unwiped:
    """The same memory, for a step that writes nothing."""

    def __init__(self, memory):
        self.__dict__ |= vars(memory)

    @contextmanager
    def borrow_scratch(self, size):
        yield self.scratch


def serve(model, pool, streams, length, output):
    leases = [Lease(pool, passing_domain("a"), random_prompt(length), 0) for _ in range(streams)]
    for lease in leases:
        while left := lease.length - lease.written:
            step(model, pool.memory, [lease], min(left, STEP_TOKENS), left <= STEP_TOKENS)
    for token in random_prompt(output):
        for lease in leases:
            lease.extend([token])
        step(model, pool.memory, leases, 1, 1)
    for lease in leases:
        lease.release()


def main():
    folder = folder_of()
    spec = read_model_spec(folder)
    model = CpuBackend(folder, spec, choose_kernels(None), usable_cores(), "q8")
    print(f"| Load | {PAGES} | {SCRATCH} | {CHECKS} | All |\n" + "|---" * 5 + "|")
    for name, (streams, length, output) in LOADS.items():
        memory = TimedMemory(streams * pages_for(length + output), spec.layout)
        memory.scratch = np.zeros(2**23, np.float32)
        pool = PagePool(memory, 600, time.monotonic)
        serve(model, pool, streams, length, output)
        seconds.clear()
        for _ in range(ROUNDS):
            serve(model, pool, streams, length, output)
        parts = [seconds[part] for part in (PAGES, SCRATCH, CHECKS)]
        whole = seconds[STEPS] + seconds[PAGES] + seconds[CHECKS]
        print(f"| {name} | " + " | ".join(f"{p / whole:.2%}" for p in [*parts, sum(parts)]) + " |")


if __name__ == "__main__":
    main()
