"""FairQueue is how tenants take turns, wherever they wait for the same thing.

Each tenant has a line of its own, oldest first, and the lines are served round-robin. So a
tenant's backlog delays another by one turn at most. No line is ever empty.
"""

from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")


class FairQueue(Generic[Item]):
    def __init__(self) -> None:
        self._lines: OrderedDict[str, deque[Item]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._lines)

    def tenants(self) -> list[str]:
        """Those who have something in the queue. The first is the one whose turn it is."""
        return list(self._lines)

    def line_of(self, tenant: str) -> Sequence[Item]:
        return self._lines.get(tenant, ())

    def append(self, tenant: str, item: Item) -> None:
        self._lines.setdefault(tenant, deque()).append(item)

    def remove(self, tenant: str, item: Item) -> None:
        """An item that has already left is passed over."""
        if item in self.line_of(tenant):
            self._lines[tenant].remove(item)
            if not self._lines[tenant]:
                del self._lines[tenant]

    def end_turn(self, tenant: str) -> None:
        self._lines.move_to_end(tenant)

    def take_turn(self) -> tuple[str, Item]:
        """Whose turn it is, and their oldest item, which stays until it is removed."""
        tenant = next(iter(self._lines))
        self.end_turn(tenant)
        return tenant, self._lines[tenant][0]
