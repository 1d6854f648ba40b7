"""CpuBackend owns a model's packed weights and its threads. A step is one call into native/."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from partywall.engine import _native
from partywall.engine.checkpoint import as_named
from partywall.engine.packed_file import PackedFile
from partywall.engine.packing import choose_packings, for_mode, is_slow_to_pack
from partywall.engine.spec import ModelSpec
from partywall.engine.weight_loader import load_weights, quantised_types
from partywall.errors import SetupError
from partywall.isolation.lease import Chunk, Window
from partywall.isolation.memory import PageMemory
from partywall.isolation.violations import IsolationError
from partywall.weights_modes import WeightsMode


class CpuBackend:
    """The Backend for the CPU. Only one thread at a time may run it."""

    def __init__(
        self,
        folder: Path,
        spec: ModelSpec,
        kernels: _native.Kernels,
        threads: int,
        weights: WeightsMode,
        *,
        keeps_packed: bool = False,
    ) -> None:
        if spec != for_mode(spec, weights):  # it would run, and give other bits
            raise ValueError(f"a spec for {weights} must come from `for_mode`")
        self._vocabulary = spec.vocabulary
        self.packings = choose_packings(spec, weights, quantised_types(folder, spec))
        try:
            self._model = _native.Model(spec, kernels, self.packings)
        except ValueError as error:  # such as experts of different types
            raise SetupError(f"{as_named(folder, folder)}: {error}") from error
        kept = None
        if keeps_packed and is_slow_to_pack(self.packings):
            kept = PackedFile(folder, spec, weights, threads)
        was_kept = kept is not None and kept.read_into(self._model.packed())
        load_weights(folder, spec, self._model, threads, matrices=not was_kept)
        if kept and not was_kept:
            kept.write(self._model.packed())
        self.weights_hash = kept.source_hash if kept else None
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
