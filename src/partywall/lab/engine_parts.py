"""Unsound stand-ins for the engine's parts, from which its faults are built."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from partywall.engine import sequence
from partywall.engine.model_runner import Backend, ModelRunner
from partywall.engine.running_batch import RunningBatch
from partywall.engine.scheduler import Scheduler, SchedulerConfig
from partywall.isolation.domain import PUBLIC_OWNER, Domain
from partywall.isolation.layout import PAGE_TOKENS
from partywall.isolation.lease import Chunk, Lease, Window
from partywall.isolation.memory import PageMemory
from partywall.isolation.pool import PagePool
from partywall.isolation.prefix_tree import PrefixTree
from partywall.lab.fault import Fault
from partywall.lab.model_needs import FULL_ATTENTION
from partywall.runtimes.embedded.loading import LoadedModel

_LIFETIME = 600


class UnwipedMemory(PageMemory):
    def wipe(self, page: int) -> None:
        pass

    def trim(self) -> None:
        pass


def full_pages(window: Window) -> list[int]:
    """Those that are full once the window is written."""
    return window.pages[: (window.start + len(window.tokens)) // PAGE_TOKENS]


def pages_of(lease: Lease) -> list[int]:
    """Those that are full now."""
    return [page.index for page in lease._pages[: lease.written // PAGE_TOKENS]]


def state_pages_of(lease: Lease) -> list[int]:
    """The side pages that hold its recurrent state as of its last written token."""
    return [page.index for page in lease._side.held[(lease.written - 1) // PAGE_TOKENS]]


class EngineFault(Fault):
    """Runs the real scheduler and kernels, with a hook wherever real engines have gone wrong."""

    need = FULL_ATTENTION
    memory_type = PageMemory
    caches = True

    def in_engine(self, sound: LoadedModel) -> Scheduler:
        self.spec = sound.runner.spec
        self.context = sound.plan.context
        self.memory = self.memory_type(sound.plan.pages, self.spec.layout)
        self.pool = _HookedPool(self)
        self.prepare()
        backend = _HookedBackend(sound.runner.backend, self.backend_for(sound), self)
        return _HookedScheduler(ModelRunner(self.spec, backend), self)

    def backend_for(self, sound: LoadedModel) -> Backend:
        """What serves until the fault is mended."""
        return sound.runner.backend

    def prepare(self) -> None:
        pass

    def on_admit(self, admitted: sequence.Sequence, lease: Lease) -> None:
        pass

    def on_stop(self, stopping: sequence.Sequence, lease: Lease) -> None:
        pass

    def tokens_to_run(self, lease: Lease, planned: int) -> int:
        return planned

    def before_step(self, window: Window, batch: Sequence[Chunk]) -> Window:
        return window

    def after_step(self, chunk: Chunk) -> None:
        pass

    def reading(self, window: Window, pages: list[int], start: int) -> Window:
        incarnations = self.memory.incarnations[pages].tolist()
        return replace(window, pages=pages, incarnations=incarnations, start=start)

    @contextmanager
    def unchecked(self, windows: list[Window]) -> Iterator[None]:
        """The native side lets anyone read a public page, so for one step full pages are that."""
        pages = [page for w in windows for page in w.pages[: w.start // PAGE_TOKENS]]
        owners = self.memory.owners[pages]
        self.memory.owners[pages] = PUBLIC_OWNER
        try:
            yield
        finally:
            self.memory.owners[pages] = owners


class _HookedPool(PagePool):
    def __init__(self, fault: EngineFault) -> None:
        super().__init__(fault.memory, _LIFETIME, time.monotonic)
        self._fault = fault

    def open_tree(self, domain: Domain) -> PrefixTree:
        tree = super().open_tree(domain)
        # As on a machine that only decodes: pages go straight back to the free list.
        if self._fault.active and not self._fault.caches:
            tree.close()
        return tree


class _HookedBackend:
    def __init__(self, sound: Backend, planted: Backend, fault: EngineFault) -> None:
        self._sound = sound
        self._planted = planted
        self._fault = fault

    def run(self, memory: PageMemory, batch: Sequence[Chunk]) -> NDArray[np.float32]:
        if not self._fault.active:
            return self._sound.run(memory, batch)
        altered = [Chunk(self._fault.before_step(window, batch), rows) for window, rows in batch]
        with self._fault.unchecked([chunk.window for chunk in altered]):
            logits = self._planted.run(memory, altered)
        for chunk in batch:
            self._fault.after_step(chunk)
        return logits

    def roll_back(self, memory: PageMemory, window: Window) -> None:
        self._sound.roll_back(memory, window)


class _HookedScheduler(Scheduler):
    def __init__(self, runner: ModelRunner, fault: EngineFault) -> None:
        super().__init__(runner, _HookedBatch(fault), SchedulerConfig())
        self._fault = fault

    def _plan(self) -> dict[sequence.Sequence, int]:
        counts = super()._plan()
        for one, lease in self.batch.running():
            if one in counts and self._fault.active:
                counts[one] = self._fault.tokens_to_run(lease, counts[one])
        return counts


class _HookedBatch(RunningBatch):
    def __init__(self, fault: EngineFault) -> None:
        super().__init__(fault.pool, SchedulerConfig().running)
        self._fault = fault

    def admit(self, tenant: str) -> tuple[sequence.Sequence, Lease] | None:
        if (admitted := super().admit(tenant)) and self._fault.active:
            self._fault.on_admit(*admitted)
        return admitted

    def _stop(self, stopping: sequence.Sequence) -> None:
        self._fault.on_stop(stopping, self.running_of(stopping.domain.tenant)[stopping])
        super()._stop(stopping)
