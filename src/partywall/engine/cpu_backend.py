"""CpuBackend owns a model's packed weights and its threads. A step is one call into native/."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from partywall.engine import _native
from partywall.engine.arithmetic import WeightsMode
from partywall.engine.spec import ModelSpec
from partywall.engine.weight_loader import load_weights
from partywall.isolation.lease import Chunk, Window
from partywall.isolation.memory import PageMemory
from partywall.isolation.violations import IsolationError


class CpuBackend:
    """The Backend for the CPU. Only one thread at a time may run it."""

    def __init__(
        self,
        folder: Path,
        spec: ModelSpec,
        kernels: _native.Kernels,
        threads: int,
        weights: WeightsMode,
    ) -> None:
        self._vocabulary = spec.vocabulary
        self._model = _native.Model(spec, kernels, weights == "q8")
        load_weights(folder, spec, self._model, threads)
        self._thread_count = threads
        self._threads = _native.ThreadPool(threads)

    def run(self, memory: PageMemory, batch: Sequence[Chunk]) -> NDArray[np.float32]:
        segments = [_segment(*chunk) for chunk in batch]
        rows = sum(len(chunk.window.tokens) for chunk in batch)
        logit_rows = sum(chunk.logit_rows for chunk in batch)
        logits = np.zeros((logit_rows, self._vocabulary), np.float32)
        size = self._model.scratch_size(rows, self._thread_count)
        with memory.borrow_scratch(size) as scratch, _checked():
            self._model.step(self._threads, memory, segments, scratch, logits)
        return logits

    def roll_back(self, memory: PageMemory, window: Window) -> None:
        with _checked():
            self._model.roll_back(memory, _segment(window, 0))


def _segment(w: Window, logit_rows: int) -> _native.Segment:
    pages = w.pages, w.incarnations, w.side_pages
    return _native.Segment(w.owner, *pages, w.start, w.tokens, logit_rows)


@contextmanager
def _checked() -> Iterator[None]:
    try:
        yield
    except _native.Violation as violation:
        raise IsolationError(str(violation)) from None
