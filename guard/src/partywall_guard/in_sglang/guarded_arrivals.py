"""GuardedArrivals checks the rows that a decode worker receives against those that it reserved.

Reserved pages are wiped, and their rows marked, before the prefill worker learns where they are.
When the engine says that a transfer is complete, every reserved row must have lost its mark. So
this asks nothing of the sender. A retracted request's rows come back in the same way.

A network card follows no stream, so the device is idle before and after each of the two.
"""

from collections.abc import Callable
from typing import Any

from partywall_guard.hooks import wrap
from partywall_guard.in_sglang.request_pages import RequestPages
from partywall_guard.in_sglang.sglang_spans import span_for
from partywall_guard.step import Span, to_device
from partywall_guard.worker_guard import WorkerGuard


class GuardedArrivals:
    def __init__(
        self,
        scheduler: Any,
        guard: WorkerGuard,
        pages: RequestPages,
        fail: Callable[[Any, str, Span], None],
    ) -> None:
        from sglang.srt.disaggregation.decode import DecodePreallocQueue

        self._guard = guard
        self._pages = pages
        self._fail = fail
        self._wait_for_the_device = scheduler.device_module.synchronize
        # On the class, since a worker that changes its role makes a new queue.
        wrap(DecodePreallocQueue, "_pre_alloc", self._reserve)
        wrap(scheduler, "_verify_kv_checksums", self._check)

    def _reserve(
        self, allocate: Callable[..., Any], queue: Any, request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        from sglang.srt.disaggregation.utils import _is_fake_transfer

        slots = allocate(queue, request, *args, **kwargs)
        tokens = request.full_untruncated_fill_ids
        start = request.prefix_len
        stop = request.kv.kv_committed_len
        span = span_for(request, start, stop, tokens)._replace(arrives=True)
        request.partywall_arrival = span
        request.partywall_owns_to = stop
        table_row = to_device([request.kv.req_pool_idx], self._guard.device)
        self._wait_for_the_device()
        # Nothing is sent for the engine's own warm-up and health checks, so they read zeros.
        self._pages.hand_over([span], table_row, blank=_is_fake_transfer(request))
        self._wait_for_the_device()
        return slots

    def _check(self, verify: Callable[[Any], None], batch: Any) -> None:
        """Before the rows are cached, and before the token that came with them is sent on."""
        spans = [request.partywall_arrival for request in batch.reqs]
        self._wait_for_the_device()
        readings = self._pages.readings(spans, batch.req_pool_indices, batch.seq_lens)
        violations = self._guard.check(spans, readings, batch.seq_lens).violations()
        for index, kind in violations.items():
            self._fail(batch.reqs[index], kind, spans[index])
        if violations:
            batch.filter_batch(keep_indices=[i for i in range(len(spans)) if i not in violations])
        if not batch.is_empty():
            verify(batch)
