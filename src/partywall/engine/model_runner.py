"""ModelRunner is how everything else runs the model, whichever back end does the arithmetic.

A back end's rows of logits get no further than here. What leaves is one checked handle for each
chunk, so that a caller who mixes them up gets an error and not another sequence's logits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from partywall.engine.spec import ModelSpec
from partywall.isolation.lease import Chunk, Lease, Window
from partywall.isolation.logits import Logits, split_logits
from partywall.isolation.memory import PageMemory


class Backend(Protocol):
    """Holds one ModelSpec's weights on some device, and does its arithmetic."""

    def run(self, memory: PageMemory, batch: Sequence[Chunk]) -> NDArray[np.float32]:
        """Writes each chunk's state to its pages, and returns the wanted logits in order.

        It must check every page's owner, incarnation and written length first, and raise
        IsolationError with nothing written if one is wrong.
        """

    def roll_back(self, memory: PageMemory, window: Window) -> None:
        """Wipes the window's tokens, which are the last written, after the same checks."""


@dataclass(frozen=True)
class ModelRunner:
    """Runs one step of a model, and ties each row of logits to the tokens that made it."""

    spec: ModelSpec
    backend: Backend

    def step(self, memory: PageMemory, batch: Sequence[Chunk]) -> list[Logits]:
        return list(split_logits(batch, self.backend.run(memory, batch)))

    def roll_back(self, memory: PageMemory, lease: Lease, length: int) -> None:
        lease.roll_back(length, partial(self.backend.roll_back, memory))
