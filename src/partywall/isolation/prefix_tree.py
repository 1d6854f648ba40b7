"""One domain's index of full pages.

An edge is a parent page and the tokens that follow it, compared whole. A tree may grow from the
public tree's pages, and never refers to any other domain's.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from partywall.isolation.domain import Domain

Edge = tuple["Page | None", bytes | int]  # a number is that of one of the parent's side pages


def edge_from(parent: "Page | None", tokens: Sequence[int]) -> Edge:
    # Bytes get Python's keyed hash, so a caller cannot choose tokens that collide.
    return parent, array("i", tokens).tobytes()


@dataclass(eq=False, slots=True)
class Page:
    """One incarnation of a page of memory. Its next owner gets a new Page."""

    index: int
    incarnation: int
    tree: "PrefixTree"
    holders: int = 1
    edge: Edge | None = field(default=None, repr=False)


class PrefixTree:
    def __init__(self, domain: Domain) -> None:
        self.domain = domain
        self.users = 0  # pages and leases
        self._pages: dict[Edge, Page] = {}
        self._closed = not domain.keeps

    def find(self, edge: Edge) -> Page | None:
        return self._pages.get(edge)

    def add(self, edge: Edge, page: Page) -> None:
        if not self._closed:
            page.edge = edge
            self._pages[edge] = page

    def remove(self, page: Page) -> None:
        if page.edge is not None:
            del self._pages[page.edge]
            page.edge = None

    def close(self) -> None:
        """Forget every page, and take no more from the leases that are still open."""
        self._closed = True
        for page in list(self._pages.values()):
            self.remove(page)
