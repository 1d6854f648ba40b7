"""A lease is one sequence's hold on pages, and the only way to reach them.

It keeps its own copy of the tokens, and reads its written length from the page table, which only
the native writer advances. So the scheduler can choose how much to compute, but not where, and
cannot file a page under tokens that the page does not hold.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from partywall.isolation.domain import Domain
from partywall.isolation.layout import PAGE_TOKENS, pages_for
from partywall.isolation.pool import PagePool
from partywall.isolation.prefix_tree import Edge, Page, edge_from
from partywall.isolation.side_pages import SidePages
from partywall.isolation.violations import IsolationError, PoolFullError


@dataclass(frozen=True, slots=True)
class Window:
    """What one step may touch for a sequence. The native side checks all of it again."""

    owner: int
    pages: list[int]
    incarnations: list[int]
    side_pages: dict[int, list[tuple[int, int]]]  # with their incarnations, by place in `pages`
    start: int
    tokens: list[int] = field(repr=False)  # from `start` on
    context: list[int] = field(repr=False)  # from position 0 to the same end


class Chunk(NamedTuple):
    """One sequence's part of a step."""

    window: Window
    logit_rows: int  # for this many of the window's last tokens


class Lease:
    def __init__(
        self, pool: PagePool, domain: Domain, tokens: Sequence[int], reuse: int, side_room: int = 0
    ) -> None:
        """Take pages for `tokens`, from the cache for at most the first `reuse` of them.

        Raises PoolFullError with nothing taken, unless `side_room` side pages would fit too.
        """
        self.checkpoints: Container[int] = ()  # the positions whose recurrent state is cached
        self._pool = pool
        self._domain = domain
        self._tree = pool.open_tree(domain)
        self._tokens = list(tokens)
        self._pages: list[Page] = []
        self._open = True
        for index in range(min(reuse, len(tokens)) // PAGE_TOKENS):
            if (cached := pool.find(self._tree, self._edge_to(index))) is None:
                break
            self._pages.append(cached)
        self.matched = len(self._pages) * PAGE_TOKENS
        self._side = SidePages(pool, self._tree, self._pages)
        self._full_pages = self._side.find_cached()
        del self._pages[self._full_pages :]
        self.written = self._full_pages * PAGE_TOKENS

        beside = [page for pages in self._side.held.values() for page in pages]
        in_use = sum(page.holders > 0 for page in self._pages + beside)
        needed = pages_for(len(tokens)) + max(side_room, len(beside))
        try:
            pool.require_room(self._tree, needed - in_use)
        except PoolFullError:
            pool.leave_tree(self._tree)
            raise
        for page in self._pages + beside:
            pool.hold(page, domain)
        self._allocate()

    @property
    def length(self) -> int:
        return len(self._tokens)

    def extend(self, tokens: Sequence[int]) -> None:
        self._require_open()
        needed = pages_for(self.length + len(tokens)) - len(self._pages)
        self._pool.require_room(self._tree, needed)
        self._tokens += tokens
        self._allocate()

    def prepare(self, count: int) -> None:
        """Take side pages for the next `count` tokens. Raises PoolFullError with nothing taken."""
        self._require_open()
        if not 0 < count <= self.length - self.written:
            raise IsolationError("bounds: a step reaches past the tokens of its lease")
        self._side.allocate(self.written, self.written + count, self.checkpoints)

    def window(self, count: int) -> Window:
        """The next `count` tokens that are not yet written."""
        self.prepare(count)
        return self._window(self.written, self.written + count)

    def roll_back(self, length: int, wipe: Callable[[Window], None]) -> None:
        """Forget the tokens from `length` on, which were guesses, and wipe those that were run."""
        self._require_open()
        changed = self._pages[length // PAGE_TOKENS :]
        if length < 0 or any(page.edge or page.holders > 1 for page in changed):
            raise IsolationError("bounds: a page that others may read cannot be rolled back")
        if length < (end := self._rows_written()):
            wipe(self._window(length, end))
        del self._tokens[length:]
        self.written = min(self.written, length)
        self._full_pages = self.written // PAGE_TOKENS

    def chunk(self, count: int, logits_from: int) -> Chunk:
        """The same window, with logits for the positions from `logits_from` on."""
        return Chunk(self.window(count), max(0, self.written + count - logits_from))

    def commit(self) -> None:
        """Learn how far the last step wrote, and cache the pages that it filled."""
        self._require_open()
        self.written = self._rows_written()
        if self.written > self.length:
            raise IsolationError("bounds: a page holds more rows than its lease has tokens")
        while self._full_pages < self.written // PAGE_TOKENS:
            self._cache(self._full_pages)
            self._full_pages += 1
        self._side.advance(self.written, self.checkpoints)

    def release(self) -> None:
        self._require_open()
        self._open = False
        self._side.release(self.written)
        while self._pages:
            self._pool.let_go(self._pages.pop())
        self._pool.leave_tree(self._tree)

    def _window(self, start: int, end: int) -> Window:
        pages = self._pages[: pages_for(end)]
        return Window(
            owner=self._domain.owner,
            pages=[page.index for page in pages],
            incarnations=[page.incarnation for page in pages],
            side_pages={
                place: [(page.index, page.incarnation) for page in beside]
                for place, beside in self._side.held.items()
                if place < len(pages)
            },
            start=start,
            tokens=self._tokens[start:end],
            context=self._tokens[:end],
        )

    def _rows_written(self) -> int:
        for index in range(self._full_pages, len(self._pages)):
            if (rows := int(self._pool.memory.written[self._pages[index].index])) < PAGE_TOKENS:
                return index * PAGE_TOKENS + rows
        return len(self._pages) * PAGE_TOKENS

    def _cache(self, index: int) -> None:
        page = self._pages[index]
        edge = self._edge_to(index)
        twin = self._pool.find(self._tree, edge)
        if twin is None:
            self._tree.add(edge, page)
            return
        # The arithmetic is exact, so a page for the same tokens holds the same bits.
        self._pool.hold(twin, self._domain)
        self._pool.let_go(page)
        self._pages[index] = twin

    def _edge_to(self, index: int) -> Edge:
        start = index * PAGE_TOKENS
        parent = self._pages[index - 1] if index else None
        return edge_from(parent, self._tokens[start : start + PAGE_TOKENS])

    def _allocate(self) -> None:
        while len(self._pages) < pages_for(self.length):
            self._pages.append(self._pool.allocate(self._tree))

    def _require_open(self) -> None:
        if not self._open:
            raise IsolationError("ownership: a lease was used after its release")
