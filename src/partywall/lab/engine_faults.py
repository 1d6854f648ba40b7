"""Faults in which one request really attends to another's keys and values."""

from collections import abc

import numpy as np

from partywall.engine.sequence import Sequence
from partywall.isolation.domain import derive_domain
from partywall.isolation.layout import PAGE_TOKENS
from partywall.isolation.lease import Chunk, Lease, Window
from partywall.lab.engine_parts import (
    EngineFault,
    UnwipedMemory,
    full_pages,
    pages_of,
)
from partywall.lab.model_needs import NO_SIDE_PAGES


class ReadAfterRefusal(EngineFault):
    name = "read-after-refusal"
    summary = (
        "A prompt too long for the pool is cut to one token, and its unwritten pages are read."
    )
    shown_by = "length"
    need = NO_SIDE_PAGES
    memory_type = UnwipedMemory
    caches = False

    # In the incident, the pool held 681,280 of the 1,048,576 tokens that were advertised.
    _SHARE_THAT_FITS = 0.65

    def on_admit(self, admitted: Sequence, lease: Lease) -> None:
        if admitted.prompt_length > self._SHARE_THAT_FITS * self.context:
            skipped = lease.length - 1
            for index, page in enumerate(lease.window(skipped).pages):
                self.memory.written[page] = min(PAGE_TOKENS, skipped - index * PAGE_TOKENS)
            lease.commit()


class UnclearedBuffer(EngineFault):
    name = "uncleared-buffer"
    summary = "Attention also reads a buffer that still holds the last request's keys and values."
    shown_by = "residue"
    need = NO_SIDE_PAGES
    caches = False

    _PAGES = 8

    def prepare(self) -> None:
        owner = derive_domain("lab", b"", None)
        lease = Lease(self.pool, owner, [0] * self._PAGES * PAGE_TOKENS, reuse=0)
        self._buffer = lease.window(lease.length).pages
        self.memory.written[self._buffer] = PAGE_TOKENS
        self._length = 0
        self._readers: dict[int, list[int]] = {}  # by a sequence's first page

    def reads_it(self, admitted: Sequence) -> bool:
        return True

    def on_admit(self, admitted: Sequence, lease: Lease) -> None:
        stale = self._buffer[: self._length] if self.reads_it(admitted) else []
        self._readers[lease.window(1).pages[0]] = stale

    def before_step(self, window: Window, batch: abc.Sequence[Chunk]) -> Window:
        stale = self._readers[window.pages[0]]
        return self.reading(window, stale + window.pages, window.start + len(stale) * PAGE_TOKENS)

    def on_stop(self, stopping: Sequence, lease: Lease) -> None:
        if pages := pages_of(lease)[: self._PAGES]:
            self._length = len(pages)
            self.memory.data[self._buffer[: len(pages)]] = self.memory.data[pages]


class StalePage(EngineFault):
    name = "stale-page"
    summary = "One page of one layer is left from the last request: too little to spell anything."
    shown_by = "influence"
    caches = False

    def prepare(self) -> None:
        sizes = [PAGE_TOKENS * one.f16_per_token for one in self.spec.layers if one.f16_per_token]
        self._last_layer = slice(sum(sizes[:-1]), sum(sizes))
        self._left = self.memory.data[0, self._last_layer].copy()

    def on_stop(self, stopping: Sequence, lease: Lease) -> None:
        for page in pages_of(lease)[-2:-1]:
            self._left = self.memory.data[page, self._last_layer].copy()

    def after_step(self, chunk: Chunk) -> None:
        if not chunk.window.start:
            self.memory.data[full_pages(chunk.window)[1:2], self._last_layer] = self._left


class UnresetState(UnclearedBuffer):
    name = "unreset-state"
    summary = "A one-token prompt is taken for a decoding step, and continues the last request."
    shown_by = "residue"

    def reads_it(self, admitted: Sequence) -> bool:
        return admitted.prompt_length == 1


class _Overwriting(EngineFault):
    """Pages that were saved from one sequence land in another's."""

    def prepare(self) -> None:
        self._saved = np.zeros((0, 0), np.uint16)

    def save(self, lease: Lease) -> None:
        self._saved = self.memory.data[pages_of(lease)]

    def land_in(self, pages: list[int]) -> None:
        if count := min(len(pages), len(self._saved)):
            self.memory.data[pages[:count]] = self._saved[:count]


class LateCopy(_Overwriting):
    name = "late-copy"
    summary = "An aborted request's pages are still being copied when the next request gets them."
    shown_by = "residue"
    caches = False

    def on_stop(self, stopping: Sequence, lease: Lease) -> None:
        if not stopping.finished:
            self.save(lease)

    def after_step(self, chunk: Chunk) -> None:
        if chunk.logit_rows:
            self.land_in(full_pages(chunk.window))
            self.prepare()


class WrongRestore(_Overwriting):
    name = "wrong-restore"
    summary = "Once the cache is full, a hit restores the last long prompt in place of its own."
    shown_by = "pressure"

    def on_stop(self, stopping: Sequence, lease: Lease) -> None:
        if stopping.prompt_length > self.context // 4 and not self.memory.free_pages:
            self.save(lease)

    def on_admit(self, admitted: Sequence, lease: Lease) -> None:
        if lease.written >= 8 * PAGE_TOKENS:
            self.land_in(pages_of(lease))
            self.prepare()


class StaleBlockTable(EngineFault):
    name = "stale-block-table"
    summary = "Beside a longer request, a short one's block table points at the longer one's pages."
    shown_by = "crosstalk"

    def before_step(self, window: Window, batch: abc.Sequence[Chunk]) -> Window:
        longest = max((chunk.window for chunk in batch), key=lambda other: other.start)
        if len(window.tokens) > 1 or longest.start < window.start + 2 * PAGE_TOKENS:
            return window
        full = window.start // PAGE_TOKENS
        return self.reading(window, longest.pages[:full] + window.pages[full:], window.start)
