"""Tally counts and logs one scheduler's violations. It never sees a salt or a token."""

import logging
from collections import deque
from collections.abc import Sequence
from typing import Any

from partywall_guard.pools import BOUNDS, KINDS
from partywall_guard.step import Span

# A step whose verdict never came fails too.
UNCHECKED = "unchecked"
# Fewer rows arrived than were reserved for them.
TRANSFER = "transfer"
FAILURE = "This request failed an isolation check, and was stopped."

_log = logging.getLogger("partywall_guard")


class Tally:
    def __init__(self) -> None:
        self._violations = dict.fromkeys([*KINDS, TRANSFER, UNCHECKED], 0)
        self._drills = 0
        # An engine that runs a step ahead fails a request in that step too.
        self._failed: deque[str] = deque(maxlen=1024)
        self._latest: dict[str, Any] | None = None

    def add(self, request: str, kind: str, span: Span, prompt_tokens: int) -> None:
        if request in self._failed:
            return
        self._failed.append(request)
        if span.drill and kind != UNCHECKED:
            self._drills += 1
            return
        if span.arrives and kind == KINDS[BOUNDS]:
            kind = TRANSFER
        self._violations[kind] += 1
        self._latest = {"kind": kind, "prompt_tokens": prompt_tokens}
        _log.error("partywall-guard: %s violation, in a request of %d tokens", kind, span.stop)

    def report(
        self, rank: int, workers: Sequence[dict[str, Any]], shared: Sequence[str] = ()
    ) -> dict[str, Any]:
        """`rank` is the data-parallel one. `shared` names the stores that all salts still share."""
        return {
            "rank": rank,
            "shared": list(shared),
            "violations": dict(self._violations),
            "latest": self._latest,
            "drills": self._drills,
            "workers": list(workers),
        }
