"""WorkerGuard owns one worker's pools, and turns each step into a verdict on its requests."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from partywall_guard.pools import BOUNDS, KINDS, Reading, StatePool
from partywall_guard.step import Span, to_device


class TensorParallelGroup(Protocol):
    world_size: int

    def all_reduce(self, tensor: Tensor, /) -> Tensor: ...


class Verdict:
    """A step's faults, on their way to the host beside its tokens."""

    def __init__(self, faults: Tensor) -> None:
        self._faults = faults.to("cpu", non_blocking=True)
        self._arrived = None
        if faults.device.type != "cpu":
            self._arrived = torch.get_device_module(faults.device).Event()
            self._arrived.record()

    def violations(self) -> dict[int, str]:
        """The kind for each span that failed, by its index. This is the step's only wait."""
        if self._arrived:
            self._arrived.synchronize()
        found: dict[int, str] = {}
        for kind, span in self._faults.nonzero().tolist():
            found.setdefault(span, KINDS[kind])
        return found


class WorkerGuard:
    def __init__(self, pools: Sequence[StatePool], ranks: TensorParallelGroup | None) -> None:
        self.pools = pools
        self.device = pools[0].memory.device
        self._ranks = ranks
        self._counters = Counter(steps=0, pages_wiped=0, rows_checked=0)

    def hand_over(self, pool: StatePool, pages: Tensor, owners: Sequence[int]) -> None:
        pool.hand_over(pages, to_device(owners, self.device))
        self._counters["pages_wiped"] += len(owners)

    def check(self, spans: Sequence[Span], readings: Sequence[Reading], lengths: Tensor) -> Verdict:
        """After the forward pass, with each pool's reading, and the lengths its kernels had."""
        claims = [(span.owner ^ span.drill, span.stop - span.slack, span.stop) for span in spans]
        readers, shortest, longest = to_device(claims, self.device).unbind(1)
        lengths = lengths[: len(spans)]
        faults = torch.zeros((len(KINDS), len(spans)), device=self.device)
        faults[BOUNDS] = (lengths < shortest) | (lengths > longest)
        for pool, reading in zip(self.pools, readings, strict=True):
            pool.check(reading, readers, faults, self._counters["steps"])
            self._counters["rows_checked"] += len(reading.slots)
        # Each rank holds some of the heads, and all must fail the same requests.
        if self._ranks and self._ranks.world_size > 1:
            faults = self._ranks.all_reduce(faults)
        failed = faults.any(0)
        for pool, reading in zip(self.pools, readings, strict=True):
            pool.disown_writes(reading, failed)
        self._counters["steps"] += 1
        return Verdict(faults)

    def report(self) -> dict[str, Any]:
        pools = [pool.name for pool in self.pools]
        return {"pools": pools, "uncovered": None, "counters": dict(self._counters)}


def uncovered_worker(reason: str) -> dict[str, Any]:
    """What a worker reports in place of a guard."""
    return {"pools": [], "uncovered": reason, "counters": {}}
