"""EncoderBatcher owns the inputs that wait for an encoder, and chooses those of each batch.

The next input is always from the tenant that has had the fewest tokens run, and a tenant's own
jobs take turns. A result finds its job by the identity of an object, and never by an id.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from partywall.engine.pooling.encoder_model import EncoderModel
from partywall.engine.pooling.encoder_tokenizer import EncoderInput
from partywall.errors import RequestError, describe_without_content
from partywall.fair_queue import FairQueue
from partywall.runtimes.pooling_limits import Row

# A newcomer waits for one batch. Larger ones are hardly faster.
BATCH_TOKENS = 256
_BACKGROUND_SHARE = 0.03
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class EncoderWork:
    """One job's inputs."""

    tenant: str
    inputs: Sequence[EncoderInput] = field(repr=False)
    mode: Literal["cls", "mean"] | None = None
    alone: bool = False  # each input is a batch by itself
    rows: list[Row] = field(default_factory=list, repr=False)
    taken: int = 0
    began: float = 0  # by the monotonic clock
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    failure: RequestError | None = None


class _Pick(NamedTuple):
    work: EncoderWork
    input: EncoderInput


class EncoderBatcher:
    def __init__(self, model: EncoderModel) -> None:
        self._model = model
        self._waiting = FairQueue[EncoderWork]()
        self._background = FairQueue[EncoderWork]()
        self._unfinished: set[EncoderWork] = set()
        self._served: dict[str, int] = {}  # tokens, for each tenant that is waiting
        self._least_served = 0  # where a newcomer starts, so that idling earns it nothing
        self._background_credit = 0.0  # tokens
        self._arrival = asyncio.Event()

    async def run(self, work: EncoderWork, *, in_the_background: bool = False) -> list[Row]:
        """Raises RequestError. If it is cancelled, the inputs that have not begun never do."""
        queue = self._background if in_the_background else self._waiting
        queue.append(work.tenant, work)
        self._unfinished.add(work)
        self._arrival.set()
        try:
            await work.ended.wait()
        finally:
            self._withdraw(work)
        if work.failure:
            raise work.failure
        return work.rows

    def fail_everything(self) -> None:
        for work in list(self._unfinished):
            self._fail(work, "model_unavailable", "This model has stopped serving.")

    async def keep_running(self) -> None:
        thread = ThreadPoolExecutor(1, "encoder")
        try:
            while await self._arrival.wait():
                self._arrival.clear()
                while self._waiting or self._background:
                    await self._run_a_batch(thread)
        finally:
            self.fail_everything()
            thread.shutdown(wait=False)

    async def _run_a_batch(self, thread: ThreadPoolExecutor) -> None:
        batch = self._next_batch()
        run = partial(self._model.run, [pick.input for pick in batch], pooling=batch[0].work.mode)
        try:
            rows = await asyncio.get_running_loop().run_in_executor(thread, run)
            results = list(zip(batch, rows, strict=True))
        except Exception as error:
            _log.error("a batch failed: %s", describe_without_content(error))
            for work, _ in batch:
                self._fail(work, "engine_error", "The engine failed during this request.")
            return
        for (work, _), row in results:
            work.rows.append(row.copy())  # a view would keep the other tenants' rows with it
            if len(work.rows) == len(work.inputs):
                work.ended.set()

    def _next_batch(self) -> list[_Pick]:
        if self._background and (self._background_credit > 0 or not self._waiting):
            pick = self._take(self._background, self._background.take_turn()[1])
            self._background_credit -= len(pick.input.tokens) * bool(self._waiting)
            return [pick]
        self._served = {
            tenant: self._served.get(tenant, self._least_served)
            for tenant in self._waiting.tenants()
        }
        batch: list[_Pick] = []
        size = 0
        while self._waiting:
            tenant = min(self._waiting.tenants(), key=self._served.__getitem__)
            work = self._waiting.line_of(tenant)[0]
            tokens = len(work.inputs[work.taken].tokens)
            if batch and (size + tokens > BATCH_TOKENS or not _go_together(batch[0].work, work)):
                break
            batch.append(self._take(self._waiting, work))
            size += tokens
            self._least_served = self._served[tenant]
            self._served[tenant] += tokens
        self._background_credit += _BACKGROUND_SHARE * size * bool(self._background)
        return batch

    def _take(self, queue: FairQueue[EncoderWork], work: EncoderWork) -> _Pick:
        pick = _Pick(work, work.inputs[work.taken])
        work.taken += 1
        work.began = work.began or time.monotonic()
        queue.remove(work.tenant, work)
        if work.taken < len(work.inputs):
            queue.append(work.tenant, work)
        return pick

    def _fail(self, work: EncoderWork, code: str, message: str) -> None:
        work.failure = RequestError(f"{message} Send it again.", status=503, code=code)
        work.ended.set()
        self._withdraw(work)

    def _withdraw(self, work: EncoderWork) -> None:
        self._unfinished.discard(work)
        if work.taken < len(work.inputs):
            self._waiting.remove(work.tenant, work)
            self._background.remove(work.tenant, work)


def _go_together(one: EncoderWork, other: EncoderWork) -> bool:
    return one.mode == other.mode and not (one.alone or other.alone)
