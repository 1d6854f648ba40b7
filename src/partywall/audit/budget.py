"""Budget owns the counts of requests and tokens, and Pace the waiting that 429s ask for."""

import asyncio
import time

_LONGEST_WAIT = 120


class StopError(Exception):
    """The audit can send nothing more. The message says why."""


class Budget:
    def __init__(self, requests: int, tokens: int) -> None:
        self.most_requests = requests
        self.most_tokens = tokens
        self.requests = 0
        self.tokens = 0

    def reserve(self, tokens: int) -> None:
        """Before a request is sent, at the most that it could cost."""
        if self.requests >= self.most_requests:
            raise StopError(f"The budget of {self.most_requests:,} requests ran out.")
        if self.tokens + tokens > self.most_tokens:
            raise StopError(f"The budget of {self.most_tokens:,} tokens ran out.")
        self.requests += 1
        self.tokens += tokens

    def settle(self, reserved: int, used: int) -> None:
        self.tokens += used - reserved

    def refund(self, reserved: int) -> None:
        """For a request that was not sent after all."""
        self.requests -= 1
        self.tokens -= reserved


class Pace:
    def __init__(self) -> None:
        self._not_before = 0.0
        self._gap = 0.0

    async def wait(self) -> None:
        while (delay := self._not_before - time.monotonic()) > 0:
            if delay > _LONGEST_WAIT:
                raise StopError(f"The endpoint asked for a pause of {delay:,.0f} seconds.")
            await asyncio.sleep(delay)
        self._not_before = time.monotonic() + self._gap
        self._gap *= 0.97

    def slow_down(self, retry_after: float | None) -> None:
        """A timed request cannot be retried, so the next 429 is worth avoiding."""
        pause = max(1.0, 2 * self._gap) if retry_after is None else retry_after
        self._not_before = max(self._not_before, time.monotonic() + pause)
        self._gap = min(max(2 * self._gap, 0.05), max(pause, 0.05), _LONGEST_WAIT / 4)
