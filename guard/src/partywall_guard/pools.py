"""The guard's own records of a pool, and the checks against them.

The records are tensors on the pool's device, and nothing here waits for that device.

- A page is wiped when it is handed over, and then has one owner.
- A row is *sealed* after the step that writes it: its position, its token and a hash of each
  layer's sample are recorded. A row that was not written, or that a failed request wrote, is not.
- A request may attend only to rows that it owns, that are sealed for that position, and that still
  match their seal.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from partywall_guard.paged_memory import MARK, PagedMemory
from partywall_guard.step import NOBODY, Rows, Span, to_device

# The kinds of violation, as the rows of a step's faults. A request is charged with its first.
KINDS = ("ownership", "bounds", "seal")
OWNERSHIP, BOUNDS, SEAL = range(len(KINDS))

_UNKNOWN = -1
# A whole prompt can arrive at once, and its samples in every layer would not fit on the device.
_ROWS_AT_ONCE = 32768
_MIXER = 0x2545F4914F6CDD1D

# Gives the slot (page * page size + row) at which the engine's kernels find each row.
PageTable = Callable[[Rows], Tensor]


class Reading(NamedTuple):
    """The rows that a step attends to. Those that it writes come first, and then cache hits."""

    rows: Rows
    slots: Tensor
    written: int
    hits: int = 0
    tokens: Tensor | None = None  # of the rows that are written or hits


class StatePool:
    """Recurrent state, which changes at every step. It is wiped and owned, and has no seals."""

    def __init__(
        self, name: str, memory: PagedMemory, page_size: int, owners: Tensor | None = None
    ) -> None:
        """Pools that overlay the same pages share `owners`."""
        self.name = name
        self.memory = memory
        self.page_size = page_size
        unowned = torch.full((memory.pages,), NOBODY, device=memory.device)
        self.owners = unowned if owners is None else owners

    def hand_over(self, pages: Tensor, owners: Tensor) -> None:
        self.memory.wipe(pages)
        # Page 0 is padding, to which every batch may write.
        self.owners[pages] = owners.where(pages != 0, NOBODY)

    def note_copies(self, sources: Tensor, targets: Tensor) -> None:
        """A copy keeps its source's owner, so copying is no way to get a page."""
        self.owners[targets] = self.owners[sources]

    def locate(
        self, spans: Sequence[Span], table: PageTable, back: Tensor | None = None
    ) -> Reading:
        """A step reads the state that the last one left, and writes a new one."""
        ends = [(i, end) for i, span in enumerate(spans) for end in (span.start, span.stop) if end]
        rows = Rows.of([(i, range(end - 1, end)) for i, end in ends], self.memory.device)
        return Reading(rows, self.within_the_pool(table(rows)), written=0)

    def check(self, reading: Reading, readers: Tensor, faults: Tensor, step: int) -> None:
        """After the forward pass. Adds to `faults`, which is [kinds, requests]."""
        requests = reading.rows.requests
        foreign = self.owners[reading.slots // self.page_size] != readers[requests]
        faults[OWNERSHIP].index_add_(0, requests, foreign.float())

    def disown_writes(self, reading: Reading, failed: Tensor) -> None:
        """What a failed request wrote may derive from another's rows, so none may read it."""
        pages = reading.slots // self.page_size
        self.owners[pages.where(failed[reading.rows.requests], 0)] = NOBODY

    def within_the_pool(self, slots: Tensor) -> Tensor:
        """Any other slot becomes padding, which nobody owns."""
        return slots.long().where((slots > 0) & (slots < self.memory.pages * self.page_size), 0)


class KVPool(StatePool):
    """Keys and values, or MLA's latents. With a `window`, a token sees that many before it."""

    def __init__(
        self,
        name: str,
        memory: PagedMemory,
        page_size: int,
        owners: Tensor | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__(name, memory, page_size, owners)
        self._window = window
        slots = memory.pages * page_size
        self._positions = torch.full((slots,), _UNKNOWN, device=memory.device)
        self._tokens = torch.full((slots,), _UNKNOWN, device=memory.device)
        self._seals = self._tokens.new_zeros((memory.layer_count, slots), dtype=torch.int16)

    def hand_over(self, pages: Tensor, owners: Tensor) -> None:
        super().hand_over(pages, owners)
        self._positions.view(-1, self.page_size).index_fill_(0, pages, _UNKNOWN)

    def note_copies(self, sources: Tensor, targets: Tensor) -> None:
        super().note_copies(sources, targets)
        for record in (self._positions, self._tokens, self._seals):
            by_page = record.view(*record.shape[:-1], -1, self.page_size)
            by_page[..., targets, :] = by_page[..., sources, :]

    def note_moves(self, sources: Tensor, targets: Tensor) -> None:
        """Of single rows, by slot: accepted drafts take the places of rejected ones."""
        size = self.page_size
        ours = self.owners[sources // size] == self.owners[targets // size]
        sound = ours & (self._positions[sources] != _UNKNOWN)
        self._positions[targets] = self._positions[targets].where(sound, _UNKNOWN)
        self._seals[:, targets] = self._seals[:, sources]

    def locate(
        self, spans: Sequence[Span], table: PageTable, back: Tensor | None = None
    ) -> Reading:
        """`back` has the spans' `shortfalls`."""
        written = []
        hits: list[tuple[int, range]] = []
        earlier: list[tuple[int, range]] = []
        tokens: list[int] = []
        hit_tokens: list[int] = []
        for index, span in enumerate(spans):
            reader = span.stop if span.arrives else span.start
            first = 0 if self._window is None else max(0, reader - self._window)
            # Rows that have left the window are not sent.
            mine = range(max(first, span.start), span.stop)
            written.append((index, mine))
            # In an engine that runs a step ahead, the last token may still be on the device.
            are_known = len(span.tokens) == span.stop - span.start
            tokens += (
                span.tokens[mine.start - span.start :] if are_known else [_UNKNOWN] * len(mine)
            )
            is_a_hit = len(span.prefix) == span.start
            (hits if is_a_hit else earlier).append((index, range(first, span.start)))
            hit_tokens += span.prefix[first:] if is_a_hit else ()
        rows = Rows.of(written + hits + earlier, self.memory.device)
        rows = rows if back is None else rows.moved_back(back)
        slots = self.within_the_pool(table(rows))
        known = to_device(tokens + hit_tokens, self.memory.device)
        return Reading(rows, slots, len(tokens), len(hit_tokens), known)

    def check(self, reading: Reading, readers: Tensor, faults: Tensor, step: int) -> None:
        (requests, positions), slots, written, hits, tokens = reading
        assert tokens is not None
        pages = slots // self.page_size
        rows = slots % self.page_size

        for first in range(0, written, _ROWS_AT_ONCE):
            some = slice(first, min(first + _ROWS_AT_ONCE, written))
            samples = self.memory.samples(pages[some], rows[some])
            unwritten = (samples == MARK).any(0)
            self._seals[:, slots[some]] = _seal(samples)
            self._positions[slots[some]] = positions[some].masked_fill(unwritten, _UNKNOWN)
        self._tokens[slots[:written]] = tokens[:written]

        foreign = self.owners[pages] != readers[requests]
        misplaced = self._positions[slots] != positions
        # Reading every layer at every step would cost too much, so they take turns.
        altered = self._altered(step % self.memory.layer_count, slots, pages, rows)
        if hits:
            hit = slice(written, written + hits)
            sealed_for = self._tokens[slots[hit]]
            misplaced[hit] |= (sealed_for != tokens[hit]) & (sealed_for != _UNKNOWN)
            for layer in range(self.memory.layer_count):
                altered[hit] |= self._altered(layer, slots[hit], pages[hit], rows[hit])
        faults.index_add_(1, requests, torch.stack([foreign, misplaced, altered]).float())

    def disown_writes(self, reading: Reading, failed: Tensor) -> None:
        mine = slice(reading.written)
        slots = reading.slots[mine].where(failed[reading.rows.requests[mine]], 0)
        self._positions.index_fill_(0, slots, _UNKNOWN)

    def _altered(self, layer: int, slots: Tensor, pages: Tensor, rows: Tensor) -> Tensor:
        return _seal(self.memory.samples_in(layer, pages, rows)) != self._seals[layer].take(slots)


def _seal(samples: Tensor) -> Tensor:
    return (samples * _MIXER >> 48).to(torch.int16)
