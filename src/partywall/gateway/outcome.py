"""An outcome is what came of one job: how it ended, what it cost, and where it ran.

The pipeline builds it from the runtime's events, so no stage reports back through shared state.
"""

import logging
import time
from asyncio import CancelledError
from dataclasses import field, replace
from typing import Literal, NamedTuple

from starlette.requests import ClientDisconnect

from partywall.errors import EngineRefusalError, RequestError, describe_without_content
from partywall.runtimes.events import (
    Delta,
    Event,
    PromptCounted,
    Protection,
    SentTo,
    Traced,
    Usage,
    join_by_choice,
)
from partywall.runtimes.lengths import check_logprob_count
from partywall.values import immutable
from partywall.verification.verifier import GeneratedReply

Ending = Literal["finished", "cancelled", "failed"]

_DELTAS_BETWEEN_JOINS = 2048
_log = logging.getLogger(__name__)


def for_caller(error: BaseException) -> RequestError:
    """Only a RequestError's own words ever reach a caller."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, CancelledError):  # its time to finish during a shutdown has run out
        message = "The server stopped during this request. Send it again."
        return RequestError(message, status=503, code="model_unavailable")
    _log.error("a request failed: %s", describe_without_content(error))
    return RequestError("The server failed on this request.", status=503, code="internal_error")


class TokenTimes(NamedTuple):
    """By the monotonic clock. 0: it did not come to that."""

    handed_over: float = 0  # to an engine
    first_token: float = 0
    last_token: float = 0


@immutable
class Outcome:
    ending: Ending
    usage: Usage  # for a job that was cut off, what it had taken until then
    replicas: tuple[str, ...]  # every upstream replica that may have seen the prompt
    reply: GeneratedReply = field(repr=False)  # empty if it was streamed, and is not to be checked
    error: RequestError | None = None  # if it failed, what the caller is told
    streamed: bool = False  # whether some of the reply has gone out
    protection: Protection = "exact"  # the weakest of any engine that may have seen the prompt
    timing: TokenTimes = field(default_factory=TokenTimes)

    @property
    def billable(self) -> Usage:
        """All the work that was done, unless the server failed and delivered none of it."""
        if self.error is None or self.streamed:
            return self.usage
        by_its_own_fault = self.error.status < 500 and self.error.status != 429
        was_run = not isinstance(self.error, EngineRefusalError)
        return self.usage if by_its_own_fault and was_run else Usage()

    def ended_by(self, error: BaseException) -> "Outcome":
        if isinstance(error, ClientDisconnect):
            return replace(self, ending="cancelled")
        return replace(self, ending="failed", error=for_caller(error))


NOT_STARTED = Outcome("cancelled", Usage(), (), GeneratedReply({}, None))


class Transcript:
    """Adds up one job's events."""

    def __init__(self, *, is_live: bool, is_checked: bool) -> None:
        self._is_live = is_live
        self._keeps_reply = is_checked or not is_live
        self._streamed = False
        self._logprobs = 0
        self._unjoined = 0
        self._replicas: list[str] = []
        self._prompt_tokens = 0
        self._completion_tokens = 0
        self._deltas: list[Delta] = []
        self._traced: Traced | None = None
        self._usage: Usage | None = None
        self._protection: Protection = "exact"
        self._handed_over = 0.0
        self._first_token = 0.0
        self._last_token = 0.0

    def add(self, event: Event) -> None:
        """Raises RequestError if the reply grows too large."""
        match event:
            case Delta():
                self._last_token = time.monotonic()
                self._first_token = self._first_token or self._last_token
                self._completion_tokens += event.token_count
                if event.logprobs:
                    self._logprobs += event.logprob_count
                    check_logprob_count(self._logprobs)
                self._streamed = self._is_live
                if self._keeps_reply:
                    self._keep(event)
            case SentTo():
                self._replicas.append(event.replica)
                if self._protection != "partitioned":
                    self._protection = event.protection
                self._deltas = []
                self._completion_tokens = 0
                self._logprobs = 0
            case PromptCounted():
                self._prompt_tokens = event.tokens
                self._handed_over = time.monotonic()
            case Traced():
                self._traced = event
            case Usage():
                self._usage = event

    def outcome(self) -> Outcome:
        return Outcome(
            ending="finished" if self._usage else "cancelled",
            usage=self._usage or Usage(self._prompt_tokens, self._completion_tokens),
            replicas=tuple(self._replicas),
            reply=GeneratedReply(join_by_choice(self._deltas), self._usage, self._traced),
            streamed=self._streamed,
            protection=self._protection,
            timing=TokenTimes(self._handed_over, self._first_token, self._last_token),
        )

    def _keep(self, delta: Delta) -> None:
        """A delta for each token would take ten times the memory of their joined text."""
        self._deltas.append(delta)
        self._unjoined += 1
        if self._unjoined == _DELTAS_BETWEEN_JOINS:
            self._deltas = list(join_by_choice(self._deltas).values())
            self._unjoined = 0
