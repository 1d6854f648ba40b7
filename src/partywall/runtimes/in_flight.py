"""Caps what one tenant can have running or queued in one runtime."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from partywall.errors import RequestError

MOST_CHOICES_PER_TENANT = 1024


class InFlight:
    def __init__(self) -> None:
        self._choices: Counter[str] = Counter()

    @contextmanager
    def counting(self, tenant: str, choices: int) -> Iterator[None]:
        if self._choices[tenant] + choices > MOST_CHOICES_PER_TENANT:
            raise RequestError(
                f"A tenant may have {MOST_CHOICES_PER_TENANT} choices running or queued at once.",
                status=429,
                code="queue_full",
            )
        self._choices[tenant] += choices
        try:
            yield
        finally:
            self._choices[tenant] -= choices
            if not self._choices[tenant]:
                del self._choices[tenant]
