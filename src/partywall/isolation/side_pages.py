"""SidePages is the part of a lease that holds its side pages, while the next token needs them.

Full ones are cached as children of the page that they are beside. So they are found only through
that page's tokens, and are evicted, expired and purged like any other.
"""

from collections.abc import Container

from partywall.isolation.domain import PUBLIC
from partywall.isolation.layout import PAGE_TOKENS, pages_for
from partywall.isolation.pool import PagePool
from partywall.isolation.prefix_tree import Page, PrefixTree


class SidePages:
    def __init__(self, pool: PagePool, tree: PrefixTree, pages: list[Page]) -> None:
        """`pages` is the lease's own list. Ours are kept by their place in it."""
        self.held: dict[int, list[Page]] = {}
        self._pool = pool
        self._tree = tree
        self._pages = pages
        self._layout = pool.memory.layout

    def find_cached(self) -> int:
        """Chooses cached ones to hold, for the most pages possible, and returns how many pages."""
        usable = len(self._pages)
        for index in reversed(range(usable if self._layout.side_pages else 0)):
            if index not in self._layout.looked_back_on(usable * PAGE_TOKENS):
                break
            edges = [(self._pages[index], part) for part in range(self._layout.side_pages)]
            self.held[index] = list(filter(None, (self._pool.find(self._tree, e) for e in edges)))
            if len(self.held[index]) < len(edges):
                self.held.clear()
                usable = index
        return usable

    def allocate(self, start: int, end: int, checkpoints: Container[int]) -> None:
        """For writing these positions. Raises PoolFullError with nothing taken."""
        places = range(start // PAGE_TOKENS, pages_for(end) if self._layout.side_pages else 0)
        wanted = [i for i in places if i == places[-1] or self._is_kept(i, checkpoints)]
        wanted = [index for index in wanted if index not in self.held]
        parts = range(self._layout.side_pages)
        self._pool.require_room(self._tree, len(wanted) * len(parts))
        for index in wanted:
            self.held[index] = [self._pool.allocate(self._tree) for _ in parts]

    def advance(self, written: int, checkpoints: Container[int]) -> None:
        """Lets go of those that are behind, but for the last full ones, where a hit could start."""
        full = sorted(index for index in self.held if index < written // PAGE_TOKENS)
        for index in full:
            if kept := self._is_kept(index, checkpoints):
                self._cache(index)
            behind = index < min(full[-1], self._layout.looked_back_on(written).start)
            # An idle public page would last longer for being used, which other tenants could see.
            if behind and not (kept and self._tree.domain == PUBLIC):
                self._let_go(index)

    def release(self, written: int) -> None:
        for index in sorted(self.held):
            if index < written // PAGE_TOKENS:
                self._cache(index)
            self._let_go(index)

    def _is_kept(self, index: int, checkpoints: Container[int]) -> bool:
        return not self._layout.recurrent or (index + 1) * PAGE_TOKENS in checkpoints

    def _cache(self, index: int) -> None:
        for part, page in enumerate(self.held[index]):
            if not page.edge and not self._pool.find(self._tree, (self._pages[index], part)):
                self._tree.add((self._pages[index], part), page)

    def _let_go(self, index: int) -> None:
        for page in self.held.pop(index):
            self._pool.let_go(page)
