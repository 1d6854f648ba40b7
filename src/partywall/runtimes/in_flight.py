"""InFlight owns a count of what each tenant's requests hold at once, and refuses any more."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from partywall.errors import RequestError

MOST_CHOICES_PER_TENANT = 1024

# When all tenants together have their most, this much more is kept for those who hold little.
_KEPT_FOR_THE_LIGHT = 0.25
_LITTLE = 0.01

# Takes more, or raises RequestError.
Take = Callable[[int], None]


class InFlight:
    def __init__(
        self, most: int = MOST_CHOICES_PER_TENANT, unit: str = "choices", in_all: int | None = None
    ) -> None:
        self._most = most
        self._unit = unit
        self._in_all = in_all
        self._held: Counter[str] = Counter()
        self._total = 0

    @contextmanager
    def counting(self, tenant: str, amount: int = 0) -> Iterator[Take]:
        taken = 0

        def take(more: int) -> None:
            nonlocal taken
            self._require_room(tenant, taken, more)
            self._held[tenant] += more
            self._total += more
            taken += more

        take(amount)
        try:
            yield take
        finally:
            self._total -= taken
            self._held[tenant] -= taken
            if not self._held[tenant]:
                del self._held[tenant]

    def _require_room(self, tenant: str, taken: int, more: int) -> None:
        if (held := self._held[tenant] + more) > self._most:
            limit = f"A tenant may have {self._most:,} {self._unit} running or queued at once"
            if taken + more > self._most:  # it would never help to wait
                message = f"{limit}, and this one alone needs more. Ask for fewer choices."
                raise RequestError(message, status=413, code="request_too_large")
            raise RequestError(f"{limit}.", status=429, code="queue_full", retry_after=1)
        if self._in_all is not None:
            extra = _KEPT_FOR_THE_LIGHT if held <= _LITTLE * self._in_all else 0
            if self._total + more > self._in_all * (1 + extra):
                message = "The server has no room for this request at the moment."
                raise RequestError(message, status=429, code="queue_full", retry_after=1)
