"""RecentLoad owns a decaying count of the tokens that each recent tenant has had.

The scheduler gives a heavy tenant short steps, so that its flood does not delay a light one. What
a tenant has waiting counts too: among many floods, each is served no more than a light tenant is.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping

_SECONDS_ABOUT = 10
_SECONDS_REMEMBERED = 60
_SECONDS_BETWEEN_SEARCHES = 0.25
_HALF_LIFE_IN_SECONDS = 5
_FEWEST_HEAVY_TOKENS = 256
_LONG_BACKLOG = 2048
_TIMES_THE_LIGHTEST = 4


class RecentLoad:
    """Tells heavy tenants from light ones, however many there are."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # Tokens, and when they were last added to; longest ago first.
        self._served: OrderedDict[str, tuple[float, float]] = OrderedDict()
        # The lightest at the last search, and all who have been served since.
        self._candidates: set[str] = set()
        self._searched = -math.inf

    def add(self, tenant: str, tokens: int) -> None:
        now = self._clock()
        before, then = self._served.pop(tenant, (0, now))
        self._served[tenant] = tokens + before * 0.5 ** ((now - then) / _HALF_LIFE_IN_SECONDS), now
        self._candidates.add(tenant)
        while next(iter(self._served.values()))[1] < now - _SECONDS_REMEMBERED:
            self._candidates.discard(self._served.popitem(last=False)[0])

    @property
    def anyone_is_about(self) -> bool:
        _, last_served = next(reversed(self._served.values()), (0, -math.inf))
        return last_served >= self._clock() - _SECONDS_ABOUT

    def heavy_among(self, backlogs: Mapping[str, int]) -> set[str]:
        """Those with far more than another tenant that is still about."""

        def served(tenant: str) -> float:
            return self._served.get(tenant, (0, 0))[0]

        def load(tenant: str) -> float:
            return served(tenant) + backlogs.get(tenant, 0)

        if (now := self._clock()) > self._searched + _SECONDS_BETWEEN_SEARCHES:
            self._searched = now
            about = [name for name, one in self._served.items() if one[1] >= now - _SECONDS_ABOUT]
            self._candidates = {min(about, key=load)} if about else set()
        most = _TIMES_THE_LIGHTEST * min(map(load, self._candidates), default=math.inf)
        long = {tenant for tenant, backlog in backlogs.items() if backlog >= _LONG_BACKLOG}
        # Beside a flood, one who asks for little at a time is light, however often it asks.
        least_backlog = _FEWEST_HEAVY_TOKENS if long else 0
        return {
            tenant
            for tenant, backlog in backlogs.items()
            if tenant in long
            or (served(tenant) >= _FEWEST_HEAVY_TOKENS and backlog > least_backlog)
            if load(tenant) > most
        }
