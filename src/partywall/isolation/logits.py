"""Logits is the only way from a step's output to a sequence.

A row of logits gives away the prompt that it came from. So rows stay tied to the domain and the
tokens that made them, and only a reader who presents the same ones gets them.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from partywall.isolation.domain import Domain
from partywall.isolation.lease import Chunk, Window
from partywall.isolation.violations import IsolationError


class Logits:
    def __init__(self, window: Window, rows: NDArray[np.float32]) -> None:
        """The rows are for the window's last tokens."""
        self._window = window
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, domain: Domain, tokens: list[int], position: int) -> NDArray[np.float32]:
        """The rows from `position` on, as [row][vocabulary], for a reader with these tokens."""
        if domain.owner != self._window.owner:
            raise IsolationError("ownership: logits were offered to another domain")
        end = position + len(self._rows)
        # Copying a long context would slow every decode step, which covers all of it anyway.
        context = tokens if end == len(tokens) else tokens[:end]
        if len(context) != end or context != self._window.context:
            raise IsolationError("ownership: logits were offered to another sequence")
        return self._rows


def split_logits(batch: Sequence[Chunk], rows: NDArray[np.float32]) -> Iterator[Logits]:
    """A back end returns all the rows of a step together, in the order of its chunks."""
    if len(rows) != sum(chunk.logit_rows for chunk in batch):
        raise IsolationError("bounds: a step gave other rows of logits than were asked for")
    for window, count in batch:
        yield Logits(window, rows[:count])
        rows = rows[count:]
