"""Recorder owns what waits to go into the ledger. Entries that arrive together share one commit.

A request's entry is waited for, and is committed before any entry about its outcome. Every other
entry is a note: it is written soon, and nobody waits for it.
"""

import asyncio
import logging
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from partywall.errors import RequestError, SetupError
from partywall.gateway.outcome import Outcome
from partywall.gateway.tenant_cache import Caller
from partywall.runtimes.job import Job
from partywall.store.ledger import Entry, Ledger

_SECONDS_A_NOTE_MAY_WAIT = 0.2
_MOST_NOTES_WAITING = 100_000
_SECONDS_TO_COMMIT = 15
_log = logging.getLogger(__name__)


class PendingEntry:
    """A request's entry, on its way to the ledger. With no future, there is none to wait for."""

    def __init__(self, written: asyncio.Future[bool] | None) -> None:
        self._written = written
        self._deadline = time.monotonic() + _SECONDS_TO_COMMIT

    async def wait(self) -> None:
        """Raises RequestError unless it is committed."""
        if (written := self._written) is None:
            return
        if not written.done():
            await asyncio.wait([written], timeout=self._deadline - time.monotonic())
        if not (written.done() and written.result()):
            message = (
                "This request could not be recorded in the ledger, and so it was not answered."
            )
            raise RequestError(message, status=503, code="ledger_unavailable")


class Recorder:
    def __init__(self, ledger: Ledger, gateway: str) -> None:
        self.failing = False
        self._ledger = ledger
        self._gateway = gateway
        self._flushing = False  # an outcome must not overtake its request
        self._thread = ThreadPoolExecutor(1)
        self._notes: deque[Entry] = deque(maxlen=_MOST_NOTES_WAITING)
        self._requests: list[tuple[Entry, asyncio.Future[bool]]] = []
        self._wake = asyncio.Event()

    def record_request(self, job: Job) -> PendingEntry:
        if job.probe:
            return PendingEntry(None)
        return self._record(id=job.id, tenant=job.tenant, model=job.model, role=job.role)

    def record_refusal(self, request_id: str, caller: Caller) -> PendingEntry:
        """Of a request that never became a job. A fault in the gateway could still leak it."""
        if caller.probe:
            return PendingEntry(None)
        return self._record(id=request_id, tenant=caller.tenant.name, model=None, role=None)

    def record_outcome(self, job: Job, outcome: Outcome) -> None:
        self.note(
            "response",
            id=job.id,
            outcome=outcome.ending,
            replicas=outcome.replicas,
            prompt_tokens=outcome.usage.prompt_tokens,
            completion_tokens=outcome.usage.completion_tokens,
        )

    def note(self, kind: str, /, **details: Any) -> None:
        self._notes.append(Entry(kind, details))

    async def keep_writing(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_A_NOTE_MAY_WAIT):
                    await self._wake.wait()
            self._wake.clear()
            await self.flush()

    async def flush(self) -> None:
        requests = self._requests
        notes = list(self._notes)
        self._requests = []
        self._notes.clear()
        if not (entries := [entry for entry, _ in requests] + notes):
            return
        committed = False
        self._flushing = True
        try:
            await asyncio.wrap_future(self._thread.submit(self._ledger.append, entries))
        except Exception as error:
            was_failing = self.failing
            self.failing = True
            self._notes.extendleft(reversed(notes))
            if not isinstance(error, SetupError):
                raise
            if not was_failing:
                _log.error("requests are refused until the ledger can be written: %s", error)
        else:
            self.failing = False
            committed = True
        finally:
            self._flushing = False
            for _, written in requests:
                written.set_result(committed)

    def _record(self, **details: str | None) -> PendingEntry:
        loop = asyncio.get_running_loop()
        written: asyncio.Future[bool] = loop.create_future()
        self._requests.append((Entry("request", details | {"gateway": self._gateway}), written))
        if len(self._requests) == 1:
            loop.call_soon(self._write_at_once)
        return PendingEntry(written)

    def _write_at_once(self) -> None:
        """On the event loop, if that needs no wait. Otherwise `keep_writing` takes over."""
        entries = [entry for entry, _ in self._requests] + list(self._notes)
        can_try = entries and not (self._flushing or self.failing)
        if not (can_try and self._ledger.append_at_once(entries)):
            self._wake.set()
            return
        for _, written in self._requests:
            written.set_result(True)
        self._requests = []
        self._notes.clear()
