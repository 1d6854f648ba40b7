"""A loaded model, and the one native call that runs a step of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from partywall.engine import _native
from partywall.engine.architecture import Architecture
from partywall.engine.options import Weights
from partywall.engine.weights import load_weights
from partywall.isolation.errors import IsolationError
from partywall.isolation.lease import Window
from partywall.isolation.memory import PageMemory

Logits = NDArray[np.float32]


class Work(NamedTuple):
    window: Window
    logit_rows: int  # for this many of the window's last tokens


class Model:
    def __init__(
        self,
        folder: Path,
        architecture: Architecture,
        kernels: _native.Kernels,
        threads: int,
        weights: Weights = "bf16",
    ) -> None:
        shape = architecture.native_shape()
        self.architecture = architecture
        self.kernels = kernels
        self.halves_per_page = shape.halves_per_page
        self._weights = _native.Model(shape, kernels, weights == "q8")
        load_weights(folder, architecture, self._weights, threads)
        self._workers = _native.Workers(threads)

    def step(self, memory: PageMemory, batch: Sequence[Work]) -> Logits:
        """Write each window's tokens to its pages, and return the wanted logits in order."""
        segments = [
            _native.Segment(w.owner, w.pages, w.generations, w.start, w.tokens, logit_rows)
            for w, logit_rows in batch
        ]
        rows = sum(len(work.window.tokens) for work in batch)
        logit_rows = sum(work.logit_rows for work in batch)
        logits = np.zeros((logit_rows, self.architecture.vocabulary), np.float32)
        scratch_size = _native.scratch_size(self._weights, self._workers, rows)
        with memory.borrow_scratch(scratch_size) as scratch:
            try:
                _native.step(
                    self._weights,
                    self._workers,
                    memory.data,
                    memory.owners,
                    memory.generations,
                    memory.written,
                    segments,
                    scratch,
                    logits,
                )
            except _native.Violation as violation:
                raise IsolationError(str(violation)) from None
        return logits
