"""Faults in the layers that are not attention: recurrent state, and mixtures of experts."""

import copy
from typing import cast

import numpy as np
from numpy.typing import NDArray

from partywall.engine.checkpoint import fetch_description
from partywall.engine.cpu_backend import CpuBackend
from partywall.engine.model_runner import Backend
from partywall.engine.sequence import Sequence
from partywall.engine.weight_loader import load_weights
from partywall.isolation.lease import Chunk, Lease
from partywall.lab.engine_parts import EngineFault, state_pages_of
from partywall.lab.model_needs import EXPERTS, RECURRENT_STATE
from partywall.runtimes.embedded.loading import LoadedModel


class StaleRecurrentState(EngineFault):
    """The real layer starts position 0 from zeros, so the old state goes in after that token."""

    name = "stale-recurrent-state"
    summary = "A request's recurrent state is not reset, and goes on from the last request's."
    shown_by = "influence"
    need = RECURRENT_STATE

    def prepare(self) -> None:
        self._left: NDArray[np.uint16] | None = None

    def on_stop(self, stopping: Sequence, lease: Lease) -> None:
        if lease.written:
            self._left = self.memory.data[state_pages_of(lease)]

    def tokens_to_run(self, lease: Lease, planned: int) -> int:
        return planned if lease.written else 1

    def after_step(self, chunk: Chunk) -> None:
        if not chunk.window.start and self._left is not None:
            self.memory.data[[page for page, _ in chunk.window.side_pages[0]]] = self._left


class MisroutedExperts(EngineFault):
    name = "misrouted-experts"
    summary = "An index is off by one, so a row gets an expert's output for another request's row."
    shown_by = "crosstalk"
    need = EXPERTS

    def backend_for(self, sound: LoadedModel) -> Backend:
        """It has its own copy of the weights, and shares the threads."""
        # Imported late: an install without the engine lacks it, and loads no model.
        from partywall.lab._faulty_layers import misrouting_model

        spec = sound.runner.spec
        origin = sound.provenance
        faulty = copy.copy(cast(CpuBackend, sound.runner.backend))
        faulty._model = misrouting_model(spec, sound.kernels, faulty.packings)
        folder = fetch_description(origin["source"], origin["revision"])
        load_weights(folder, spec, faulty._model, faulty._thread_count)
        return faulty
