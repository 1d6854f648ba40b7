"""PageMemory owns the bytes that hold tenant data, and the table that the native side checks.

A page is zeroed before it can have another owner, and its incarnation number goes up, so that any
reference from its last life is refused. Scratch is zeroed after every step.
"""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from partywall.isolation.domain import NO_OWNER
from partywall.isolation.layout import PageLayout
from partywall.isolation.violations import IsolationError


class PageMemory:
    def __init__(self, pages: int, layout: PageLayout) -> None:
        self.layout = layout
        # A private mapping takes memory only as its pages are written.
        self._mapping = mmap.mmap(-1, pages * layout.f16_per_page * 2, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.data = np.frombuffer(self._mapping, np.uint16).reshape(pages, layout.f16_per_page)
        self.owners = np.full(pages, NO_OWNER, np.uint64)
        self.incarnations = np.zeros(pages, np.uint64)
        self.written = np.zeros(pages, np.int32)
        self.scratch = np.zeros(0, np.float32)
        self._free = list(reversed(range(pages)))
        self._untrimmed: set[int] = set()

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def allocate(self, owner: int) -> int:
        page = self._free.pop()
        if self.owners[page] != NO_OWNER:
            raise IsolationError("ownership: a page in the free list has an owner")
        self._untrimmed.discard(page)
        self.owners[page] = owner
        return page

    def free(self, page: int, owner: int) -> None:
        if self.owners[page] != owner:
            raise IsolationError("ownership: a page was freed by a domain that does not own it")
        self.wipe(page)
        self.written[page] = 0
        self.incarnations[page] += 1
        self.owners[page] = NO_OWNER
        self._free.append(page)
        self._untrimmed.add(page)

    def wipe(self, page: int) -> None:
        self.data[page] = 0

    def wipe_all(self) -> None:
        self.data[self.owners != NO_OWNER] = 0

    @contextmanager
    def borrow_scratch(self, size: int) -> Iterator[NDArray[np.float32]]:
        if size > len(self.scratch):
            # Unlike NumPy's own memory, a mapping starts on a cache line.
            self.scratch = np.frombuffer(mmap.mmap(-1, 4 * size, mmap.MAP_PRIVATE), np.float32)
        try:
            yield self.scratch[:size]
        finally:
            self.scratch[:size] = 0

    def trim(self) -> None:
        """Give the memory of free pages, already wiped, back to the system."""
        size = self.data.strides[0]
        unit = mmap.PAGESIZE
        for page in self._untrimmed:
            start = -(-page * size // unit) * unit
            end = (page + 1) * size // unit * unit
            if start < end:
                self._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)
        self._untrimmed.clear()
