"""Recorder owns what waits to go into the ledger. Entries that arrive together share one commit.

A request's entry is committed before its prompt goes to an engine. Its outcome and its charge are
committed together, once, before its reply ends. Every other entry is a note: it is written soon,
and nobody waits for it.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from partywall.errors import RequestError, SetupError
from partywall.gateway.outcome import Outcome
from partywall.gateway.refusals import Refusals
from partywall.money import spelled
from partywall.patience import patience
from partywall.runtimes.events import Usage
from partywall.runtimes.job import Job
from partywall.store.journal import Journal, JournalBatch
from partywall.store.ledger import Entry
from partywall.store.tenant_store import Tenant
from partywall.store.usage import UsageKey

_SECONDS_A_NOTE_MAY_WAIT = 0.2
_MOST_NOTES_WAITING = 100_000
_SECONDS_TO_COMMIT = 12
_SECONDS_AN_ERROR_WAITS = 2
_SECONDS_A_SHUTDOWN_WAITS = 2  # less than the server gives a request that it has cut
_SECONDS_TO_FLUSH = 2
_SECONDS_BETWEEN_CHAININGS = 0.5
_UNAVAILABLE = "ledger_unavailable"
_log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, journal: Journal, gateway: str) -> None:
        self._journal = journal
        self._gateway = gateway
        self._thread = ThreadPoolExecutor(1)
        self._chaining_thread = ThreadPoolExecutor(1)
        self._refusals = Refusals()
        self._builds: dict[str, Sequence[str]] = {}  # by recorded job, until its outcome
        self._open = JournalBatch(1)
        self._sealed: JournalBatch | None = None  # being written, or else in doubt
        self.failing = False
        # Those who wait hear whether the next attempt wrote the open batch.
        self._attempt: asyncio.Future[bool] | None = None
        self._wake = asyncio.Event()

    async def record_request(self, tenant: Tenant, job: Job, builds: Sequence[str]) -> None:
        """Raises RequestError unless it is committed, and the ledger can still be written."""
        await self.require_working()
        if job.id not in self._builds:
            self._builds[job.id] = builds
            where = {"model": job.model, "role": job.role, "builds": builds}
            await self._commit_request(job.id, tenant, job.key_id, **where)
        elif builds != self._builds[job.id]:
            self._builds[job.id] = builds
            await self._commit(Entry("moved", {"id": job.id, "builds": builds}))

    async def record_refusal(
        self, request_id: str, tenant: Tenant, key_id: str, cause: RequestError | None = None
    ) -> None:
        """Of a request that reached no engine. A fault in the gateway could still leak it."""
        has_waited_in_vain = self.failing and cause is not None and cause.code == _UNAVAILABLE
        if self._refusals.lists_another(tenant) and not has_waited_in_vain:
            await self.require_working()
            await self._commit_request(request_id, tenant, key_id, model=None, role=None)

    def has_recorded(self, job: Job) -> bool:
        return job.id in self._builds

    async def record_outcome(self, tenant: Tenant, job: Job, outcome: Outcome) -> None:
        """Raises RequestError if the job finished, and its charge is not committed in time.

        The entry and the charge are still written later.
        """
        billed = outcome.billable
        details: dict[str, Any] = {
            "id": job.id,
            "outcome": outcome.ending,
            "replicas": outcome.replicas,
            "prompt_tokens": outcome.usage.prompt_tokens,
            "completion_tokens": outcome.usage.completion_tokens,
            "cached_tokens": outcome.usage.cached_tokens or 0,
            "charged": billed.total_tokens,
            "day": str(job.generation.today),
            "price": job.price,
            "cost": spelled(job.cost_of(billed)),
            "protection": outcome.protection,
        }
        del self._builds[job.id]
        self._open.entries.append(Entry("response", details))
        if not billed.total_tokens:
            return
        self._charge(tenant, job, billed, 1)
        batch = self._open.number
        is_finished = outcome.ending == "finished"
        try:
            await self._until_committed(
                batch, _SECONDS_TO_COMMIT if is_finished else _SECONDS_AN_ERROR_WAITS
            )
        except asyncio.CancelledError:  # a shutdown, which leaves time for a healthy commit
            with suppress(asyncio.CancelledError):  # then too, it is withheld if unpaid
                await self._until_committed(batch, _SECONDS_A_SHUTDOWN_WAITS)
        if is_finished and not self._is_committed(batch):
            raise _unrecorded()

    def record_withheld(self, tenant: Tenant, job: Job, refund: Usage) -> None:
        """The outcome's own entry cannot be changed, since it may have been committed."""
        amounts = {"refunded": refund.total_tokens, "cost": spelled(-job.cost_of(refund))}
        self._open.entries.append(Entry("withheld", {"id": job.id, **amounts}))
        if refund.total_tokens:
            self._charge(tenant, job, refund, -1)

    def note(self, kind: str, /, **details: Any) -> None:
        if len(self._open.entries) < _MOST_NOTES_WAITING:
            self._open.entries.append(Entry(kind, details))

    async def require_working(self) -> None:
        """While it fails, nothing is added. So refused requests cannot pile up in memory."""
        if self.failing and not await self._is_written_within(_SECONDS_TO_COMMIT):
            raise _unrecorded()

    async def keep_writing(self) -> None:
        jobs = [self._keep_committing]
        if self._journal.uses_the_inbox:
            jobs.append(self._keep_chaining)
        tasks = [asyncio.create_task(job()) for job in jobs]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _keep_chaining(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_CHAININGS)
            await self._chain()

    async def _chain(self) -> None:
        loop = asyncio.get_running_loop()
        with suppress(SetupError):  # a commit or the tenant cache logs it
            while await loop.run_in_executor(self._chaining_thread, self._journal.chain):
                pass

    async def _keep_committing(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_A_NOTE_MAY_WAIT):
                    await self._wake.wait()
            self._wake.clear()
            self._open.entries += self._refusals.take_counts()
            await self._write()

    async def flush(self) -> None:
        """The last write, after `keep_writing`. What the store does not take is set aside."""
        self._open.entries += self._refusals.take_counts(early=True)
        with suppress(TimeoutError):
            async with patience(_SECONDS_TO_FLUSH):
                await self._write()
                if self._journal.uses_the_inbox:
                    await self._chain()
        if unwritten := [batch for batch in (self._sealed, self._open) if batch and batch.entries]:
            try:
                path = self._journal.set_aside(unwritten)
            except SetupError as error:
                _log.error("the last entries of the ledger are lost: %s", error)
            else:
                _log.warning("the last entries of the ledger wait in %s for the next start", path)

    def _charge(self, tenant: Tenant, job: Job, usage: Usage, times: int) -> None:
        key = UsageKey(
            str(job.generation.today), tenant.id, job.model, job.key_id, job.price.text()
        )
        counts = self._open.charges[key]
        counts["requests"] += times
        counts["prompt_tokens"] += times * usage.prompt_tokens
        counts["cached_tokens"] += times * (usage.cached_tokens or 0)
        counts["completion_tokens"] += times * usage.completion_tokens

    async def _commit_request(
        self, request_id: str, tenant: Tenant, key_id: str, **where: object
    ) -> None:
        # `tenant` is no name, since nothing could ever erase it from here.
        who = {"id": request_id, "tenant": tenant.id, "tenant_id": tenant.id, "key_id": key_id}
        await self._commit(Entry("request", {**who, **where, "gateway": self._gateway}))

    async def _commit(self, entry: Entry) -> None:
        self._open.entries.append(entry)
        if not await self._is_written_within(_SECONDS_TO_COMMIT):
            raise _unrecorded()

    def _is_committed(self, batch: int) -> bool:
        return batch < (self._sealed or self._open).number

    async def _until_committed(self, batch: int, seconds: float) -> None:
        """It outlasts a failed attempt: the reply's work is done, and the fault may be brief."""
        deadline = time.monotonic() + seconds
        while not self._is_committed(batch) and (left := deadline - time.monotonic()) > 0:
            if not await self._is_written_within(left):
                await asyncio.sleep(_SECONDS_A_NOTE_MAY_WAIT)

    async def _is_written_within(self, seconds: float) -> bool:
        if (attempt := self._attempt) is None:
            loop = asyncio.get_running_loop()
            attempt = loop.create_future()
            self._attempt = attempt
            if len(self._builds) <= 1:  # few others, if any, could share the commit
                self._write_at_once()
            else:
                loop.call_soon(self._write_at_once)
        if not attempt.done():
            await asyncio.sleep(0)  # as a rule that is enough, and it costs less than a timer
        if not attempt.done():
            with suppress(TimeoutError):
                async with patience(seconds):
                    await asyncio.shield(attempt)
        return attempt.done() and attempt.result()

    def _write_at_once(self) -> None:
        """On the event loop, if that needs no wait. Otherwise `keep_writing` takes over."""
        if self._attempt is None:
            return
        if self._sealed or not self._commit_the_open_at_once():
            self._wake.set()
            return
        self._attempt.set_result(True)
        self._attempt = None

    def _commit_the_open_at_once(self) -> bool:
        if not self._journal.commit_at_once(self._open):
            return False
        self._open = JournalBatch(self._open.number + 1)
        return True

    async def _write(self) -> None:
        attempt = self._attempt
        self._attempt = None
        written = False
        try:
            await self._commit_the_sealed()
            # Whatever arrives during a commit on the thread must follow it there. So under load
            # it would never be left, unless the quick way were tried first.
            if self._open.entries and not self._commit_the_open_at_once():
                self._sealed = self._open
                self._open = JournalBatch(self._open.number + 1)
                await self._commit_the_sealed()
            written = True
        except SetupError as error:
            if not self.failing:
                _log.error("requests are refused until the ledger can be written: %s", error)
        finally:
            self.failing = not written
            if attempt:
                attempt.set_result(written)

    async def _commit_the_sealed(self) -> None:
        if batch := self._sealed:
            if not await self._journal.commit_directly(batch):
                loop = asyncio.get_running_loop()
                await loop.run_in_executor(self._thread, self._journal.commit, batch)
            self._sealed = None


def _unrecorded() -> RequestError:
    message = "This request could not be recorded in the ledger, and so it was not answered."
    return RequestError(message, status=503, code=_UNAVAILABLE)
