"""GuardedScheduler hooks one SGLang scheduler, and its model runner.

All of the guard's device work is queued around the forward pass, on that stream. So with the
overlap scheduler, a wipe comes after any write that an earlier step still owes. The verdict is read
with the step's result, before any token is committed.
"""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from torch import Tensor

from partywall_guard.hooks import refuse_features, wrap
from partywall_guard.in_sglang.guarded_arrivals import GuardedArrivals
from partywall_guard.in_sglang.request_pages import RequestPages
from partywall_guard.in_sglang.sglang_pools import find_pools
from partywall_guard.in_sglang.sglang_spans import claim_reserved_rows, spans_of
from partywall_guard.self_test import require_sound
from partywall_guard.step import Span
from partywall_guard.tally import FAILURE, UNCHECKED, Tally
from partywall_guard.worker_guard import Verdict, WorkerGuard

# Each moves or writes rows outside a forward pass, or spreads them over ranks.
_UNCOVERED_FLAGS = (
    "dllm_algorithm",
    "enable_multi_layer_eagle",
    "enable_hierarchical_cache",
    "enable_unified_cache_external_linker",
    "enable_lmcache",
    "enable_flexkv",
    "enable_hisparse",
    "enable_unified_memory",
    "disaggregation_decode_enable_offload_kvcache",
)
_UNCOVERED_SIZES = ("pp_size", "dcp_size", "attn_cp_size")
# The engine has turned NEXTN, which is MTP, into EAGLE.
_DRAFT_ALGORITHMS = ("EAGLE", "EAGLE3", "STANDALONE")


class GuardedScheduler:
    def __init__(self, scheduler: Any, tally: Tally) -> None:
        """Raises before it has hooked anything, unless a hook has moved."""
        from sglang.srt.runtime_context import max_speculative_num_draft_tokens

        self._scheduler = scheduler
        self._tally = tally
        self._runner = scheduler.tp_worker.model_runner
        _refuse_what_is_uncovered(scheduler)
        drafters = scheduler.draft_worker._draft_model_runners() if scheduler.draft_worker else ()
        self._drafts = max_speculative_num_draft_tokens() if drafters else 0
        self._pools = find_pools(self._runner, drafters)
        self.guard = WorkerGuard([pool for pool in self._pools if pool], scheduler.attn_tp_group)
        for pool in self.guard.pools:
            require_sound(pool)
        self._pages = RequestPages(self._runner, self._pools, self.guard)
        self._spans: list[Span] = []
        self._verdict: Verdict | None = None
        self._abort = scheduler._abort_unavailable
        wrap(self._runner, "forward", self._forward)
        if self._pools.state:
            wrap(self._runner.token_to_kv_pool.mamba_pool, "copy_from", self._copy_state)
        if drafters:
            wrap(scheduler.draft_worker, "forward_batch_generation", self._speculate)
            wrap(self._runner.token_to_kv_pool, "move_kv_cache", self._move_rows)
        GuardedArrivals(scheduler, self.guard, self._pages, self._fail)
        wrap(scheduler, "run_batch", self._run_batch)
        wrap(scheduler, "process_batch_result", self._process_result)
        # A beam's rows belong to no request of its batch.
        refusal = "partywall-guard does not allow beam search."
        wrap(type(scheduler.beam_coordinator), "validate_and_init", lambda *_: refusal)

    def _run_batch(self, run: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._spans = spans_of(batch, self._drafts)
        self._verdict = None
        result = run(batch, *args, **kwargs)
        result.partywall_check = (list(batch.reqs), self._spans, self._verdict)
        self._spans = []
        return result

    def _speculate(self, run: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        """The draft model runs first, and in rows beyond the step's, so all are wiped before it."""
        claims = list(map(claim_reserved_rows, batch.reqs, self._spans))
        self._pages.hand_over(claims, batch.req_pool_indices)
        return run(batch, *args, **kwargs)

    def _forward(self, forward: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not (spans := self._spans):
            return forward(batch, *args, **kwargs)
        lengths = batch.seq_lens.clone()
        if batch.forward_mode.is_target_verify():
            width = batch.spec_info.draft_token_num
            spans = [span._replace(stop=span.start + width) for span in spans]
            lengths += width
        if not self._drafts:
            self._pages.hand_over(spans, batch.req_pool_indices)
        # The scheduler may rewrite the page table as soon as the kernels have read it.
        readings = self._pages.readings(spans, batch.req_pool_indices, lengths)
        tracked = self._tracked_slots(batch, len(spans))
        output = forward(batch, *args, **kwargs)
        self._verdict = self.guard.check(spans, readings, lengths)
        if self._pools.state and tracked:
            self._pools.state.note_copies(*tracked)
        return output

    def _move_rows(self, move: Callable[..., None], targets: Tensor, sources: Tensor) -> None:
        move(targets, sources)
        self._pools.full.note_moves(sources, targets)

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
            self._fail(requests[index], kind, spans[index])
        return process(batch, result)

    def _fail(self, request: Any, kind: str, span: Span) -> None:
        from sglang.srt.managers.req_types import FINISH_ABORT

        # A client can choose its request's id, and so use one twice.
        name = f"{request.rid} {request.time_stats.wait_queue_entry_time}"
        self._tally.add(name, kind, span, len(request.origin_input_ids))
        # A request that has left the batch commits nothing, and is not cached.
        if not self._scheduler.still_in_batch(request):
            return
        if self._scheduler.disaggregation_mode.value == "prefill":
            # This way, the engine also tells the decode worker, and never completes the transfer.
            request.skip_radix_cache_insert = True
            request.request_finish(FINISH_ABORT(FAILURE, HTTPStatus.SERVICE_UNAVAILABLE))
        else:
            self._abort(request, message=FAILURE)


def _refuse_what_is_uncovered(scheduler: Any) -> None:
    from sglang.srt.runtime_context import get_context

    settings = get_context().resolved_server_args_dict()
    model = scheduler.model_config
    used = {name: settings[name] for name in _UNCOVERED_FLAGS}
    used |= {name: settings[name] > 1 for name in _UNCOVERED_SIZES}
    threshold = "disaggregation_decode_host_receive_threshold"
    used[threshold] = settings[threshold] < 1
    algorithm = settings["speculative_algorithm"]
    has_windows = type(scheduler.tp_worker.model_runner.token_to_kv_pool).__name__ == "SWAKVPool"
    drafts_trees = algorithm and (settings["speculative_eagle_topk"] or 1) > 1
    refuse_features(
        {
            **{f"--{name.replace('_', '-')}": value for name, value in used.items()},
            f"speculation by {algorithm}": algorithm and algorithm not in _DRAFT_ALGORITHMS,
            "a model that is not a decoder": model.is_encoder_decoder or not model.is_generation,
            "layers that share KV": getattr(model.hf_text_config, "num_kv_shared_layers", 0),
            "trees of drafts beside sliding windows": drafts_trees and has_windows,
        }
    )
