"""Probe is the base of every probe: a control, planned rounds, and a verdict.

A probe clears an endpoint only if its control passed, which shows that it could have seen a leak.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from partywall.audit.budget import StopError
from partywall.audit.calls import Reply
from partywall.audit.results import Evidence, ProbeResult, TestTrace
from partywall.audit.sequential_test import SequentialTest
from partywall.audit.session import RoundError, Session

_FAILURES_IN_A_ROW = 6


class Probe:
    name: ClassVar[str]
    subject: ClassVar[str] = ""  # in a list of what was tested; by default its name
    question: ClassVar[str]
    sends: ClassVar[str]
    remedy: ClassVar[str]
    disturbs_others: ClassVar[bool] = False
    brief_rounds: ClassVar[int] = 12

    def __init__(self, session: Session, result: ProbeResult, extra_threshold: float = 0) -> None:
        self._extra_threshold = extra_threshold
        self.session = session
        self.endpoint = session.endpoint
        self.canaries = session.canaries
        self.chance = session.chance
        self.result = result
        # Set when no leak is shown, and yet the endpoint cannot be cleared.
        self.doubt: str | None = None
        self.empty_rounds = 0  # those in which B's replies held nothing to look at

    async def probe(self) -> str:
        """Returns what was tried; or, if the control did not pass, why not."""
        raise NotImplementedError

    async def run(self) -> None:
        """Fills in the result, even when the audit is stopped or cancelled."""
        result = self.result
        budget = self.session.budget
        began = time.monotonic()
        requests = budget.requests
        tokens = budget.tokens
        result.summary = "The audit was interrupted during this probe."
        heard = self.session.replies_heard
        empty = self.session.replies_empty
        try:
            result.summary = await self.probe()
            is_mute = self.session.replies_empty - empty > self.session.replies_heard - heard
            if is_mute and result.control_passed:
                result.control_passed = False
                result.summary = "Most of B's replies were empty, and so could show nothing."
            result.verdict = "no_leak_found" if result.control_passed else "skipped"
        except RoundError as error:
            result.summary = f"Too many requests failed: {error}."
        except StopError as error:
            result.summary = str(error)
            raise
        finally:
            result.requests = budget.requests - requests
            result.tokens = budget.tokens - tokens
            result.seconds = round(time.monotonic() - began, 3)
            if self.leaked:
                result.evidence = self.session.take_evidence()[:3]
                result.verdict = "leak"
                result.summary = result.evidence[0].summary
            elif self.doubt:
                result.verdict = "inconclusive"
                result.summary = self.doubt

    @property
    def leaked(self) -> bool:
        return bool(self.session.evidence)

    @contextmanager
    def controlling(self) -> Iterator[None]:
        budget = self.session.budget
        requests = budget.requests
        tokens = budget.tokens
        try:
            yield
        finally:
            self.result.control_requests += budget.requests - requests
            self.result.control_tokens += budget.tokens - tokens

    def start_test(self, name: str, strategies: int) -> SequentialTest:
        test = SequentialTest(strategies, self._extra_threshold)
        self.result.tests.append(TestTrace(name, test.history))
        return test

    def conclude(self, test: SequentialTest, summary: str) -> None:
        if test.rejects and not self.leaked:
            self.session.evidence.append(
                Evidence("statistics", summary, p_value=10**-test.log10_e_value)
            )

    async def play(
        self,
        one_round: Callable[[int], Awaitable[object]],
        planned: int,
        more: Callable[[int], bool] = lambda played: False,
    ) -> None:
        """Until a leak shows, or the plan is done and `more` declines. Failed rounds are redone."""
        planned = min(planned, self.brief_rounds) if self.session.brief else planned
        played = 0
        failures = 0
        in_a_row = 0
        while not self.leaked and (played < planned or more(played)):
            heard = self.session.replies_heard
            empty = self.session.replies_empty
            try:
                await one_round(played)
            except RoundError:
                failures = failures + 1
                in_a_row = in_a_row + 1
                if in_a_row >= _FAILURES_IN_A_ROW or failures > 2 * max(planned, played):
                    raise
            else:
                played = played + 1
                in_a_row = 0
                self.result.rounds += 1
                if self.session.replies_empty > empty and self.session.replies_heard == heard:
                    self.empty_rounds += 1
            if self.session.after_round and not self.leaked:
                await self.session.after_round()


async def together(*requests: Coroutine[Any, Any, Reply]) -> list[Reply]:
    """All of them end before an error is raised, so that none runs on into the next round."""
    replies = []
    for outcome in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        replies.append(outcome)
    return replies
