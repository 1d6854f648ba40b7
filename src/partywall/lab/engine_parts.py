"""Unsound stand-ins for the engine's parts, from which its faults are built."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from partywall.engine import sequence
from partywall.engine.model import Logits, Model, Work
from partywall.engine.roster import Line, Roster
from partywall.engine.scheduler import Limits, Scheduler
from partywall.isolation.domain import PUBLIC_OWNER, Domain
from partywall.isolation.lease import Lease, Window
from partywall.isolation.memory import PAGE_TOKENS, PageMemory
from partywall.isolation.pool import PagePool
from partywall.isolation.prefix_tree import PrefixTree
from partywall.lab.fault import Fault

_LIFETIME = 600


class UnwipedMemory(PageMemory):
    def wipe(self, page: int) -> None:
        pass

    def trim(self) -> None:
        pass


class UncachingPool(PagePool):
    """As on a machine that only decodes: pages go straight back to the free list."""

    fault: Fault

    def open_tree(self, domain: Domain) -> PrefixTree:
        tree = super().open_tree(domain)
        if self.fault.active:
            tree.close()
        return tree


def full_pages(window: Window) -> list[int]:
    """Those that are full once the window is written."""
    return window.pages[: (window.start + len(window.tokens)) // PAGE_TOKENS]


def pages_of(lease: Lease) -> list[int]:
    """Those that are full now."""
    return [page.index for page in lease._pages[: lease.written // PAGE_TOKENS]]


class EngineFault(Fault):
    """Runs the real scheduler and kernels, with a hook wherever real engines have gone wrong."""

    memory_type = PageMemory
    pool_type = PagePool

    def in_engine(self, sound: Scheduler, context: int) -> Scheduler:
        self.context, self.layers = context, sound.model.architecture.layers
        self.memory = self.memory_type(*sound.pool.memory.data.shape)
        self.pool = self.pool_type(self.memory, _LIFETIME, sound.pool.clock)
        if isinstance(self.pool, UncachingPool):
            self.pool.fault = self
        self.prepare()
        scheduler = Scheduler(_HookedModel(sound.model, self), self.pool, Limits())
        scheduler.roster = _HookedRoster(self)
        return scheduler

    def prepare(self) -> None:
        pass

    def on_admit(self, admitted: sequence.Sequence, lease: Lease) -> None:
        pass

    def on_stop(self, stopping: sequence.Sequence, lease: Lease) -> None:
        pass

    def before_step(self, window: Window, batch: Sequence[Work]) -> Window:
        return window

    def after_step(self, work: Work) -> None:
        pass

    def reading(self, window: Window, pages: list[int], start: int) -> Window:
        generations = self.memory.generations[pages].tolist()
        return replace(window, pages=pages, generations=generations, start=start)

    @contextmanager
    def unchecked(self, windows: list[Window]) -> Iterator[None]:
        """The native side lets anyone read a public page, so for one step full pages are that."""
        pages = [page for w in windows for page in w.pages[: w.start // PAGE_TOKENS]]
        owners, self.memory.owners[pages] = self.memory.owners[pages], PUBLIC_OWNER
        try:
            yield
        finally:
            self.memory.owners[pages] = owners


class _HookedModel(Model):
    def __init__(self, sound: Model, fault: EngineFault) -> None:
        vars(self).update(vars(sound))
        self._fault = fault

    def step(self, memory: PageMemory, batch: Sequence[Work]) -> Logits:
        if not self._fault.active:
            return super().step(memory, batch)
        altered = [Work(self._fault.before_step(window, batch), rows) for window, rows in batch]
        with self._fault.unchecked([work.window for work in altered]):
            logits = super().step(memory, altered)
        for work in batch:
            self._fault.after_step(work)
        return logits


class _HookedRoster(Roster):
    def __init__(self, fault: EngineFault) -> None:
        super().__init__(fault.pool, Limits().running)
        self._fault = fault

    def admit(self, tenant: str) -> tuple[sequence.Sequence, Lease] | None:
        if (admitted := super().admit(tenant)) and self._fault.active:
            self._fault.on_admit(*admitted)
        return admitted

    def _stop(self, line: Line, sequence: sequence.Sequence) -> None:
        self._fault.on_stop(sequence, line.running[sequence])
        super()._stop(line, sequence)
