"""InFlight owns a count of what each tenant's requests hold at once, and refuses any more."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from partywall.errors import RequestError

MOST_CHOICES_PER_TENANT = 1024


class InFlight:
    def __init__(self, most: int = MOST_CHOICES_PER_TENANT, unit: str = "choices") -> None:
        self._most = most
        self._unit = unit
        self._held: Counter[str] = Counter()

    @contextmanager
    def counting(self, tenant: str, amount: int = 0) -> Iterator[Callable[[int], None]]:
        """Yields a function that takes more."""
        taken = 0

        def take(more: int) -> None:
            nonlocal taken
            if self._held[tenant] + more > self._most:
                message = (
                    f"A tenant may have {self._most:,} {self._unit} running or queued at once."
                )
                raise RequestError(message, status=429, code="queue_full", retry_after=1)
            self._held[tenant] += more
            taken += more

        take(amount)
        try:
            yield take
        finally:
            self._held[tenant] -= taken
            if not self._held[tenant]:
                del self._held[tenant]
