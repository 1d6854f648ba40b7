"""BackgroundQueue owns the work that the engine does beside serving, which today is replays.

Ordinary work gets idle time, and never more than a small share of busy time. Urgent work, which a
caller is waiting for, alternates with the steps that serve. Within each kind, tenants take turns.
"""

from collections.abc import Iterator

from partywall.fair_queue import FairQueue

# Does a little each time that it is advanced.
BackgroundWork = Iterator[None]

SHARE_OF_BUSY_TIME = 0.03
_MOST_SECONDS_SAVED_UP = 0.1


class BackgroundQueue:
    """Decides which background work is next, and whether it may interrupt serving."""

    def __init__(self) -> None:
        self._ordinary = FairQueue[BackgroundWork]()
        self._urgent = FairQueue[BackgroundWork]()
        self._credit = 0.0  # seconds of busy time that ordinary work may take

    def __bool__(self) -> bool:
        return bool(self._ordinary or self._urgent)

    @property
    def urgent(self) -> bool:
        return bool(self._urgent)

    @property
    def due(self) -> bool:
        """Whether some may run although the engine is busy."""
        return self.urgent or (bool(self) and self._credit > 0)

    def add(self, tenant: str, work: BackgroundWork, *, urgent: bool) -> None:
        (self._urgent if urgent else self._ordinary).append(tenant, work)

    def step(self) -> None:
        queue = self._urgent or self._ordinary
        tenant, work = queue.take_turn()
        try:
            next(work)
        except StopIteration:
            queue.remove(tenant, work)

    def earn(self, seconds_serving: float) -> None:
        earned = self._credit + SHARE_OF_BUSY_TIME * seconds_serving
        self._credit = min(earned, _MOST_SECONDS_SAVED_UP)

    def spend(self, seconds: float) -> None:
        self._credit -= seconds
