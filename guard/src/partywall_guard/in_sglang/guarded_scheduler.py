"""GuardedScheduler hooks one SGLang scheduler, and its model runner.

All of the guard's device work is queued around the forward pass, on that stream. So with the
overlap scheduler, a wipe comes after any write that an earlier step still owes. The verdict is read
with the step's result, before any token is committed.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from partywall_guard.hooks import refuse_features, wrap
from partywall_guard.in_sglang.sglang_pools import find_pools
from partywall_guard.pools import PageTable, StatePool
from partywall_guard.self_test import require_sound
from partywall_guard.step import Rows, Span, is_drill, owner_of, to_device
from partywall_guard.tally import FAILURE, UNCHECKED, Tally
from partywall_guard.worker_guard import Verdict, WorkerGuard

# Each moves or writes rows outside a forward pass, or spreads them over ranks.
_UNCOVERED_FLAGS = (
    "speculative_algorithm",
    "dllm_algorithm",
    "enable_hierarchical_cache",
    "enable_unified_cache_external_linker",
    "enable_lmcache",
    "enable_flexkv",
    "enable_hisparse",
    "enable_unified_memory",
)
_UNCOVERED_SIZES = ("pp_size", "dcp_size", "attn_cp_size")


class GuardedScheduler:
    def __init__(self, scheduler: Any, tally: Tally) -> None:
        """Raises before it has hooked anything, unless a hook has moved."""
        self._scheduler = scheduler
        self._tally = tally
        self._runner = scheduler.tp_worker.model_runner
        _refuse_what_is_uncovered(scheduler)
        self._pools = find_pools(self._runner)
        self.guard = WorkerGuard([pool for pool in self._pools if pool], scheduler.attn_tp_group)
        for pool in self.guard.pools:
            require_sound(pool)
        self._spans: list[Span] = []
        self._verdict: Verdict | None = None
        self._abort = scheduler._abort_unavailable
        wrap(self._runner, "forward", self._forward)
        if self._pools.state:
            wrap(self._runner.token_to_kv_pool.mamba_pool, "copy_from", self._copy_state)
        wrap(scheduler, "run_batch", self._run_batch)
        wrap(scheduler, "process_batch_result", self._process_result)
        # A beam's rows belong to no request of its batch.
        refusal = "partywall-guard does not allow beam search."
        wrap(type(scheduler.beam_coordinator), "validate_and_init", lambda *_: refusal)

    def _run_batch(self, run: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._spans = _spans_of(batch)
        self._verdict = None
        result = run(batch, *args, **kwargs)
        result.partywall_check = (list(batch.reqs), self._spans, self._verdict)
        self._spans = []
        return result

    def _forward(self, forward: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not (spans := self._spans):
            return forward(batch, *args, **kwargs)
        readings = []
        # The scheduler may rewrite the page table as soon as the kernels have read it.
        for pool in self.guard.pools:
            readings.append(reading := pool.locate(spans, self._table_of(pool, batch)))
            if fresh := self._first_rows_of_pages(pool, spans):
                slots = reading.slots[to_device([row for row, _ in fresh], self.guard.device)]
                self.guard.hand_over(pool, slots // pool.page_size, [owner for _, owner in fresh])
        lengths = batch.seq_lens.clone()
        tracked = self._tracked_slots(batch, len(spans))
        output = forward(batch, *args, **kwargs)
        self._verdict = self.guard.check(spans, readings, lengths)
        if self._pools.state and tracked:
            self._pools.state.note_copies(*tracked)
        return output

    def _table_of(self, pool: StatePool, batch: Any) -> PageTable:
        tables = self._runner.req_to_token_pool

        def slots_of(rows: Rows) -> Tensor:
            table_rows = batch.req_pool_indices[rows.requests]
            if pool is self._pools.state:
                slots: Tensor = tables.get_mamba_indices(table_rows)
            else:
                slots = tables.req_to_token[table_rows, rows.positions]
            if pool is self._pools.window:
                slots = self._runner.token_to_kv_pool.translate_loc_from_full_to_swa(slots)
            return slots

        return slots_of

    def _first_rows_of_pages(self, pool: StatePool, spans: list[Span]) -> list[tuple[int, int]]:
        """As indices into the pool's reading, each with the owner that its page now gets."""
        fresh = []
        row = 0
        for span in spans:
            if pool is self._pools.state:
                # Any other state is a copy of a checkpoint, and has that one's owner.
                fresh += [] if span.start else [(row, span.owner)]
                row += 2 if span.start else 1
            else:
                rows = range(-span.start % pool.page_size, span.stop - span.start, pool.page_size)
                fresh += [(row + first, span.owner) for first in rows]
                row += span.stop - span.start
        return fresh

    def _tracked_slots(self, batch: Any, count: int) -> tuple[Tensor, Tensor] | None:
        """The kernels copy some requests' states to these slots, as checkpoints for the cache."""
        if not self._pools.state or batch.mamba_track_mask is None:
            return None
        live = self._runner.req_to_token_pool.get_mamba_indices(batch.req_pool_indices[:count])
        return live, batch.mamba_track_indices[:count].where(batch.mamba_track_mask[:count], live)

    def _copy_state(self, copy: Callable[..., None], sources: Tensor, targets: Tensor) -> None:
        assert self._pools.state is not None
        copy(sources, targets)
        self._pools.state.note_copies(sources, targets)

    def _process_result(self, process: Callable[..., Any], batch: Any, result: Any) -> Any:
        requests, spans, verdict = result.partywall_check
        unchecked = dict.fromkeys(range(len(spans)), UNCHECKED)
        for index, kind in (verdict.violations() if verdict else unchecked).items():
            request = requests[index]
            # A client can choose its request's id, and so use one twice.
            name = f"{request.rid} {request.time_stats.wait_queue_entry_time}"
            self._tally.add(name, kind, spans[index], len(request.origin_input_ids))
            # A request that has left the batch commits nothing, and is not cached.
            if self._scheduler.still_in_batch(request):
                self._abort(request, message=FAILURE)
        return process(batch, result)


def _refuse_what_is_uncovered(scheduler: Any) -> None:
    from sglang.srt.runtime_context import get_context

    settings = get_context().resolved_server_args_dict()
    model = scheduler.model_config
    used = {name: settings[name] for name in _UNCOVERED_FLAGS}
    used |= {name: settings[name] > 1 for name in _UNCOVERED_SIZES}
    used["disaggregation_mode"] = settings["disaggregation_mode"] != "null"
    refuse_features(
        {
            **{f"--{name.replace('_', '-')}": value for name, value in used.items()},
            "a model that is not a decoder": model.is_encoder_decoder or not model.is_generation,
            "layers that share KV": getattr(model.hf_text_config, "num_kv_shared_layers", 0),
        }
    )


def _spans_of(batch: Any) -> list[Span]:
    if not batch.reqs:
        return []
    spans = []
    extends = batch.forward_mode.is_extend()
    decoding = set(batch.decoding_reqs or ()) if extends else ()
    for index, stop in enumerate(batch.seq_lens_cpu.tolist()):
        request = batch.reqs[index]
        salt = request._user_cache_salt
        span = Span(owner_of(salt), stop - 1, stop, drill=is_drill(salt))
        if extends and request not in decoding:
            start = batch.prefix_lens[index]
            tokens = request.get_fill_ids()
            span = span._replace(start=start, tokens=tokens[start:stop], prefix=tokens[:start])
        spans.append(span)
    return spans
