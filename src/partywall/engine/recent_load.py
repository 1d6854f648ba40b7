"""RecentLoad owns a decaying count of the tokens that each recent tenant has had.

The scheduler gives a heavy tenant short steps, so that its flood does not delay a light one.
"""

from collections import OrderedDict
from collections.abc import Callable

_TENANTS_REMEMBERED = 16
_SECONDS_REMEMBERED = 10
_HALF_LIFE_IN_SECONDS = 5
_FEWEST_HEAVY_TOKENS = 256
_TIMES_THE_LIGHTEST = 4


class RecentLoad:
    """Tells heavy tenants from light ones."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # Tokens, and when they were last added to; longest ago first.
        self._served: OrderedDict[str, tuple[float, float]] = OrderedDict()

    def add(self, tenant: str, tokens: int) -> None:
        now = self._clock()
        before, then = self._served.pop(tenant, (0, now))
        self._served[tenant] = tokens + before * 0.5 ** ((now - then) / _HALF_LIFE_IN_SECONDS), now
        if len(self._served) > _TENANTS_REMEMBERED:
            self._served.popitem(last=False)

    def is_heavy(self, tenant: str) -> bool:
        """Whether it has had far more than another tenant that is still about."""
        tokens, _ = self._served.get(tenant, (0, 0))
        if tokens < _FEWEST_HEAVY_TOKENS:
            return False
        since = self._clock() - _SECONDS_REMEMBERED
        lately = (theirs for theirs, then in self._served.values() if then >= since)
        return tokens > _TIMES_THE_LIGHTEST * min(lately, default=tokens)
