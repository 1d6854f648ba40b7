"""Chores owns the work that the engine does beside serving, and decides when it may run.

A chore is an iterator that does a little on each step. Ordinary ones get idle time, and a small
share of busy time. Urgent ones, which a caller is waiting for, alternate with serving.
"""

from collections import deque
from collections.abc import Iterator

Chore = Iterator[None]

SHARE_OF_BUSY_TIME = 0.03
_MOST_SECONDS_SAVED_UP = 0.1


class _Turns:
    """Tenants take turns, so that one's backlog does not hold up another."""

    def __init__(self) -> None:
        self.lines: dict[str, deque[Chore]] = {}

    def step(self) -> None:
        line = self.lines.pop(tenant := next(iter(self.lines)))
        try:
            next(line[0])
        except StopIteration:
            line.popleft()
        if line:
            self.lines[tenant] = line


class Chores:
    def __init__(self) -> None:
        self._ordinary, self._urgent = _Turns(), _Turns()
        self._credit = 0.0

    def __bool__(self) -> bool:
        return bool(self._ordinary.lines or self._urgent.lines)

    @property
    def urgent(self) -> bool:
        return bool(self._urgent.lines)

    @property
    def due(self) -> bool:
        """Whether one may run although the engine is busy."""
        return self.urgent or (bool(self) and self._credit > 0)

    def add(self, tenant: str, chore: Chore, *, urgent: bool) -> None:
        (self._urgent if urgent else self._ordinary).lines.setdefault(tenant, deque()).append(chore)

    def step(self) -> None:
        (self._urgent if self.urgent else self._ordinary).step()

    def earn(self, seconds_serving: float) -> None:
        earned = self._credit + SHARE_OF_BUSY_TIME * seconds_serving
        self._credit = min(earned, _MOST_SECONDS_SAVED_UP)

    def spend(self, seconds: float) -> None:
        self._credit -= seconds
