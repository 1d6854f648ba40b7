"""Verifier is the protocol for checking one reply. Exact replay implements it.

A verifier only judges. gateway/reply_checks.py decides which replies are checked, and what follows
from a mismatch.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from partywall.runtimes.events import Delta, Usage
from partywall.runtimes.job import Job


class CheckResult(enum.Enum):
    """The values are what the ledger and the metrics call them."""

    MATCH = "matched"
    MISMATCH = "differed"
    UNCHECKED = "failed"  # the check itself failed, which is no evidence either way


@dataclass(frozen=True, slots=True)
class GeneratedReply:
    """As the gateway got it from the runtime, which may have been cut off anywhere."""

    choices: Mapping[int, Delta] = field(repr=False)  # by index, each joined into one
    usage: Usage | None  # None: it was cut off


class Verifier(Protocol):
    async def check(self, job: Job, reply: GeneratedReply, *, urgent: bool) -> CheckResult:
        """An urgent check has someone waiting for it. Any other must barely slow the serving."""
