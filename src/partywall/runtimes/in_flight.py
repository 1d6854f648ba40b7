"""InFlight owns a count of what each tenant's requests hold at once, and refuses any more."""

from collections.abc import Callable
from contextlib import AbstractContextManager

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
        self._held: dict[str, int] = {}
        self._total = 0

    def counting(self, tenant: str, amount: int = 0) -> AbstractContextManager[Take]:
        return _Holding(self, tenant, amount)

    def _add(self, tenant: str, amount: int) -> None:
        self._total += amount
        if held := self._held.get(tenant, 0) + amount:
            self._held[tenant] = held
        else:
            self._held.pop(tenant, None)

    def _require_room(self, tenant: str, taken: int, more: int) -> None:
        if (held := self._held.get(tenant, 0) + more) > self._most:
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


class _Holding:
    """What one request holds. Each has several, and a generator would take longer."""

    def __init__(self, count: InFlight, tenant: str, first: int) -> None:
        self._count = count
        self._tenant = tenant
        self._first = first
        self._taken = 0

    def __enter__(self) -> Take:
        self._take(self._first)
        return self._take

    def __exit__(self, *_: object) -> None:
        self._count._add(self._tenant, -self._taken)

    def _take(self, more: int) -> None:
        self._count._require_room(self._tenant, self._taken, more)
        self._count._add(self._tenant, more)
        self._taken += more
