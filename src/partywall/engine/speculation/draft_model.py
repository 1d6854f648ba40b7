"""DraftModel guesses with a smaller model. It has a pool of its own, for one sequence at a time.

Nothing in that pool is cached: it is wiped when its sequence stops. A guess need not be exact, so
the model reads only the sequence's last few hundred tokens.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from partywall.engine import _native
from partywall.engine.layers import Attention
from partywall.engine.model_runner import ModelRunner
from partywall.engine.page_budget import LONGEST_CHUNK
from partywall.engine.sequence import Sequence
from partywall.engine.spec import ModelSpec
from partywall.engine.speculation.prompt_lookup import Guess
from partywall.isolation.domain import passing_domain
from partywall.isolation.layout import pages_for
from partywall.isolation.lease import Lease
from partywall.isolation.memory import PageMemory
from partywall.isolation.pool import PagePool

MOST_GUESSES = 8
# It starts again from the last LONGEST_CHUNK tokens once it has read this many.
_CONTEXT = 1024
DRAFT_PAGES = pages_for(_CONTEXT + MOST_GUESSES)


def as_a_draft(spec: ModelSpec) -> ModelSpec:
    """Without windows, whose old pages could not be had back for rolling back."""
    layers = (replace(x, window=None) if isinstance(x, Attention) else x for x in spec.layers)
    return replace(spec, layers=tuple(layers))


class DraftModel:
    """Follows one sequence, and runs a few tokens ahead of it."""

    def __init__(self, runner: ModelRunner, kernels: _native.Kernels) -> None:
        self.memory = PageMemory(DRAFT_PAGES, runner.spec.layout)
        self._pool = PagePool(self.memory, 0, lambda: 0)
        self._runner = runner
        self._kernels = kernels
        self._domain = passing_domain("")
        self._lease: Lease | None = None
        self._read: list[int] = []  # the lease's tokens
        self._first = 0  # their position in the sequence

    def guesses(self, sequence: Sequence) -> Iterator[Guess]:
        """Each takes one of its steps. A chance is the model's own confidence."""
        lease = self._follow(sequence.tokens)
        for ahead in range(MOST_GUESSES):
            last = lease.length - 1
            (logits,) = self._runner.step(
                self.memory, [lease.chunk(last + 1 - lease.written, last)]
            )
            lease.commit()
            (row,) = logits.read(self._domain, self._read, last)
            try:
                token = sequence.guess(row, ahead)
                chance = math.exp(row[token] - self._kernels.log_partition(row))
            except ValueError:  # its logits are not finite
                return
            lease.extend([token])
            self._read.append(token)
            yield Guess(token, chance)

    def forget(self) -> None:
        if self._lease is not None:
            self._lease.release()
        self._lease = None
        self._read = []

    def _follow(self, tokens: list[int]) -> Lease:
        """Brings the lease to the end of these tokens, with at least the last one unwritten."""
        length = len(tokens) - self._first
        if self._lease is None or length > min(_CONTEXT, len(self._read) + LONGEST_CHUNK):
            self.forget()
            self._first = max(0, len(tokens) - LONGEST_CHUNK)
            self._lease = Lease(self._pool, self._domain, [], reuse=0)
        # Models that share a tokenizer may pad their vocabularies differently.
        wanted = [token % self._runner.spec.vocabulary for token in tokens[self._first :]]
        pairs = enumerate(zip(self._read, wanted[:-1], strict=False))
        agreed = next((i for i, (a, b) in pairs if a != b), min(len(self._read), len(wanted) - 1))
        self._runner.roll_back(self.memory, self._lease, agreed)
        self._lease.extend(wanted[agreed:])
        self._read = wanted
        return self._lease
