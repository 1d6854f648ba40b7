"""Recorder owns what waits to go into the ledger. Entries that arrive together share one commit."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from typing import Any

from partywall.errors import RequestError, SetupError
from partywall.gateway.meter import Meter
from partywall.runtimes.protocol import Event, Generation, Usage
from partywall.store.ledger import Entry, Ledger

_SECONDS_A_NOTE_MAY_WAIT = 0.2
_MOST_NOTES_WAITING = 100_000
_SECONDS_TO_COMMIT = 15
_log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, ledger: Ledger, meter: Meter) -> None:
        self.gateway = ""
        self.failing = False
        self.meter = meter
        self._ledger = ledger
        self._flushing = False  # a response must not overtake its request
        self._thread = ThreadPoolExecutor(1)
        self._notes: deque[Entry] = deque(maxlen=_MOST_NOTES_WAITING)
        self._requests: list[tuple[Entry, asyncio.Future[bool]]] = []
        self._wake = asyncio.Event()

    def note(self, kind: str, /, **details: Any) -> None:
        """It is written soon, and nobody waits for it."""
        self._notes.append(Entry(kind, details))

    def request(
        self, name: str, tenant: str, model: str | None, role: str | None
    ) -> asyncio.Future[bool]:
        details = {"id": name, "tenant": tenant, "model": model, "role": role}
        written: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._requests.append((Entry("request", details | {"gateway": self.gateway}), written))
        if len(self._requests) == 1:
            written.get_loop().call_soon(self._write_at_once)
        return written

    def _write_at_once(self) -> None:
        entries = [entry for entry, _ in self._requests] + list(self._notes)
        if (
            self._flushing
            or self.failing
            or not entries
            or not self._ledger.append_at_once(entries)
        ):
            self._wake.set()
            return
        for _, written in self._requests:
            written.set_result(True)
        self._requests = []
        self._notes.clear()

    async def recorded(
        self,
        events: AsyncGenerator[Event, None],
        generation: Generation,
        tenant: str,
        model: str,
        role: str,
    ) -> AsyncGenerator[Event, None]:
        """The engine works while the request is written, and nothing goes out until it is."""
        written = self.request(generation.id, tenant, model, role)
        outcome, tally = "cancelled", generation.tally
        try:
            async with aclosing(events):
                async for event in events:
                    if not (written.done() and written.result()):
                        await require(written)
                    if isinstance(event, Usage):
                        outcome = "finished"
                        tally.prompt_tokens = event.prompt_tokens
                        tally.cached_tokens = event.cached_tokens or 0
                        tally.completion_tokens = event.completion_tokens
                    yield event
        except Exception:
            outcome = "failed"
            await require(written)
            raise
        finally:
            self.note(
                "response",
                id=generation.id,
                outcome=outcome,
                replicas=generation.replicas,
                prompt_tokens=tally.prompt_tokens,
                completion_tokens=tally.completion_tokens,
            )
            self.meter.add(tenant, model, generation, outcome)

    async def keep_writing(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_A_NOTE_MAY_WAIT):
                    await self._wake.wait()
            self._wake.clear()
            await self.flush()

    async def flush(self) -> None:
        requests, notes = self._requests, list(self._notes)
        self._requests = []
        self._notes.clear()
        if not (entries := [entry for entry, _ in requests] + notes):
            return
        self._flushing = True
        try:
            await asyncio.wrap_future(self._thread.submit(self._ledger.append, entries))
        except SetupError as error:
            if not self.failing:
                _log.error("requests are refused until the ledger can be written: %s", error)
            self.failing = True
            self._notes.extendleft(reversed(notes))
        else:
            self.failing = False
        self._flushing = False
        for _, written in requests:
            written.set_result(not self.failing)


async def require(written: asyncio.Future[bool]) -> None:
    await asyncio.wait([written], timeout=_SECONDS_TO_COMMIT)
    if not (written.done() and written.result()):
        message = "This request could not be recorded in the ledger, and so it was not answered."
        raise RequestError(message, status=503, code="ledger_unavailable")
