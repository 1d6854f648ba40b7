"""Verifier is the protocol for checking one reply. Exact replay and re-scoring implement it.

A verifier only judges. gateway/reply_checks.py decides which replies are checked, and what follows
from a mismatch.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from partywall.runtimes.events import Delta, Shape, Traced, Usage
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
    traced: Traced | None = None


class Suspect(NamedTuple):
    replica: str
    shape: Shape


class Judgement(NamedTuple):
    result: CheckResult
    suspect: Suspect | None = None  # for a mismatch that is no proof, where to look


class Verifier(Protocol):
    async def check(self, job: Job, reply: GeneratedReply, *, urgent: bool) -> Judgement:
        """An urgent check has someone waiting for it. Any other must barely slow the serving."""

    async def reproduce(self, suspect: Suspect) -> CheckResult:
        """Checks requests of its own. No tenant has chosen those, so a mismatch here is proof."""
