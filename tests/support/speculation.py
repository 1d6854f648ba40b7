"""An engine that speculates, and that keeps the size of each step."""

from dataclasses import replace

from partywall.engine.cpu_backend import CpuBackend
from partywall.engine.families import read_model_spec
from partywall.engine.host import choose_kernels
from partywall.engine.model_runner import ModelRunner
from partywall.engine.speculation.draft_model import DraftModel, as_a_draft
from partywall.engine.speculation.speculator import Speculator
from tests.support.engine import Clock, new_pool, scheduler_over


class CountingBackend:
    """A step takes a second, and `row_seconds` more for each row after its first."""

    def __init__(self, backend, clock, seconds=1, row_seconds=0.2):
        self.rows = []
        self.roll_back = backend.roll_back
        self._backend = backend
        self._clock = clock
        self._costs = seconds, row_seconds

    def run(self, memory, batch):
        self.rows.append(sum(len(chunk.window.tokens) for chunk in batch))
        self._clock.now += self._costs[0] + self._costs[1] * (self.rows[-1] - 1)
        return self._backend.run(memory, batch)


def speculating(model, draft_folder=None, pages=600, **costs):
    """A draft model is ten times as fast. The scheduler's `rows` has the size of each step."""
    clock = Clock()
    draft = None
    if draft_folder:
        spec = as_a_draft(read_model_spec(draft_folder))
        kernels = choose_kernels(None)
        backend = CountingBackend(
            CpuBackend(draft_folder, spec, kernels, 1, "q8"), clock, 0.1, 0.02
        )
        draft = DraftModel(ModelRunner(spec, backend), kernels)
    backend = CountingBackend(model.backend, clock, **costs)
    pool = new_pool(model, pages, lifetime=10**9, clock=clock)
    speculator = Speculator(clock, model.spec.vocabulary, draft)
    scheduler = scheduler_over(replace(model, backend=backend), pool, speculator)
    scheduler.rows = backend.rows
    return scheduler
