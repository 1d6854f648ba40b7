"""What every probe has: a control, planned rounds, and a verdict."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from partywall.audit.budget import StopError
from partywall.audit.calls import Reply
from partywall.audit.findings import Evidence, ProbeResult, Test
from partywall.audit.session import RoundError, Session
from partywall.audit.wager import Wager

_FAILURES_IN_A_ROW = 6


class Probe:
    name: ClassVar[str]
    question: ClassVar[str]
    sends: ClassVar[str]
    remedy: ClassVar[str]
    disturbs_others: ClassVar[bool] = False
    brief_rounds: ClassVar[int] = 12

    def __init__(self, session: Session, result: ProbeResult) -> None:
        self.session = session
        self.endpoint = session.endpoint
        self.canaries = session.canaries
        self.chance = session.chance
        self.result = result
        # Set when no leak is shown, and yet the endpoint cannot be cleared.
        self.doubt: str | None = None

    async def probe(self) -> str:
        """Returns what was tried; or, if the control did not pass, why not."""
        raise NotImplementedError

    async def run(self) -> None:
        """Fills in the result, even when the audit is stopped or cancelled."""
        result, budget, began = self.result, self.session.budget, time.monotonic()
        requests, tokens = budget.requests, budget.tokens
        result.summary = "The audit was interrupted during this probe."
        try:
            result.summary = await self.probe()
            result.verdict = "no_leak_found" if result.control_passed else "skipped"
        except RoundError as error:
            result.summary = f"Too many requests failed: {error}."
        except StopError as error:
            result.summary = str(error)
            raise
        finally:
            result.requests, result.tokens = budget.requests - requests, budget.tokens - tokens
            result.seconds = round(time.monotonic() - began, 3)
            if self.leaked:
                result.evidence, self.session.evidence = self.session.evidence[:3], []
                result.verdict, result.summary = "leak", result.evidence[0].summary
            elif self.doubt:
                result.verdict, result.summary = "inconclusive", self.doubt

    @property
    def leaked(self) -> bool:
        return bool(self.session.evidence)

    @contextmanager
    def controlling(self) -> Iterator[None]:
        budget = self.session.budget
        requests, tokens = budget.requests, budget.tokens
        try:
            yield
        finally:
            self.result.control_requests += budget.requests - requests
            self.result.control_tokens += budget.tokens - tokens

    def wager(self, name: str, strategies: int) -> Wager:
        wager = Wager(strategies, self.session.raised_bar)
        self.result.tests.append(Test(name, wager.history))
        return wager

    def conclude(self, wager: Wager, summary: str) -> None:
        if wager.won and not self.leaked:
            self.session.evidence.append(Evidence("statistics", summary, p_value=10**-wager.wealth))

    async def play(
        self,
        one_round: Callable[[int], Awaitable[object]],
        planned: int,
        more: Callable[[int], bool] = lambda played: False,
    ) -> None:
        """Until a leak shows, or the plan is done and `more` declines. Failed rounds are redone."""
        planned = min(planned, self.brief_rounds) if self.session.brief else planned
        played = failures = in_a_row = 0
        while not self.leaked and (played < planned or more(played)):
            try:
                await one_round(played)
            except RoundError:
                failures, in_a_row = failures + 1, in_a_row + 1
                if in_a_row >= _FAILURES_IN_A_ROW or failures > 2 * max(planned, played):
                    raise
            else:
                played, in_a_row = played + 1, 0
                self.result.rounds += 1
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
