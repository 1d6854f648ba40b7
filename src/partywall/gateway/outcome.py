"""An outcome is what came of one job: how it ended, what it cost, and where it ran.

The pipeline builds it from the runtime's events, so no stage reports back through shared state.
"""

import logging
from asyncio import CancelledError
from dataclasses import dataclass, field, replace
from typing import Literal

from starlette.requests import ClientDisconnect

from partywall.errors import RequestError, describe_without_content
from partywall.runtimes.events import (
    Delta,
    Event,
    PromptCounted,
    SentTo,
    Traced,
    Usage,
    join_by_choice,
)
from partywall.verification.verifier import GeneratedReply

Ending = Literal["finished", "cancelled", "failed"]

_log = logging.getLogger(__name__)


def for_caller(error: BaseException) -> RequestError:
    """Only a RequestError's own words ever reach a caller."""
    if isinstance(error, RequestError):
        return error
    _log.error("a request failed: %s", describe_without_content(error))
    return RequestError("The server failed on this request.", status=503, code="internal_error")


@dataclass(frozen=True, slots=True)
class Outcome:
    ending: Ending
    usage: Usage  # for a job that was cut off, what it had taken until then
    replicas: tuple[str, ...]  # every upstream replica that may have seen the prompt
    reply: GeneratedReply = field(repr=False)  # empty if it was streamed, and is not to be checked
    error: RequestError | None = None  # if it failed, what the caller is told

    @property
    def billable(self) -> Usage:
        """A job that failed is free. A caller who leaves pays for the work until then."""
        return Usage() if self.ending == "failed" else self.usage

    def ended_by(self, error: BaseException) -> "Outcome":
        if isinstance(error, ClientDisconnect):
            return replace(self, ending="cancelled")
        if isinstance(error, CancelledError):  # its time to finish during a shutdown has run out
            message = "The server stopped during this request. Send it again."
            error = RequestError(message, status=503, code="model_unavailable")
        return replace(self, ending="failed", error=for_caller(error))


NOT_STARTED = Outcome("cancelled", Usage(), (), GeneratedReply({}, None))


class Transcript:
    """Adds up one job's events."""

    def __init__(self, *, keeps_reply: bool) -> None:
        self._keeps_reply = keeps_reply
        self._replicas: list[str] = []
        self._prompt_tokens = 0
        self._completion_tokens = 0
        self._deltas: list[Delta] = []
        self._traced: Traced | None = None
        self._usage: Usage | None = None

    def add(self, event: Event) -> None:
        match event:
            case Delta():
                self._completion_tokens += event.token_count
                if self._keeps_reply:
                    self._deltas.append(event)
            case SentTo():
                self._replicas.append(event.replica)
            case PromptCounted():
                self._prompt_tokens = event.tokens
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
        )
