"""GuardedWorker hooks one vLLM worker. It checks the block tables that the kernels were given."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from partywall_guard.hooks import refuse_features, wrap
from partywall_guard.in_vllm.planner import Arrival, StepPlan
from partywall_guard.in_vllm.vllm_pools import find_pools
from partywall_guard.self_test import require_sound
from partywall_guard.step import Rows, Span, shortfalls, to_device
from partywall_guard.worker_guard import Verdict, WorkerGuard

# Each drafts from the request's own tokens and rows, and leaves the scheduler's counts alone.
_DRAFT_METHODS = ("eagle", "eagle3", "mtp", "draft_model", "medusa", "ngram", "suffix")
# Each reads straight into the blocks, between steps, once the worker is told to.
_CONNECTORS = ("NixlConnector", "NixlPullConnector")


class GuardedWorker:
    def __init__(self, worker: Any) -> None:
        from vllm.distributed import get_tp_group

        _refuse_what_is_uncovered(worker.vllm_config)
        self._worker = worker
        with torch.inference_mode():
            self.guard = WorkerGuard(find_pools(worker.model_runner), get_tp_group())
            for pool in self.guard.pools:
                require_sound(pool)
        self._pending: tuple[list[str], Verdict] | None = None
        wrap(worker, "execute_model", self._execute_model)
        wrap(worker, "sample_tokens", self._sample_tokens)

    @torch.inference_mode()
    def _execute_model(self, execute: Callable[[Any], Any], step: Any) -> Any:
        # The engine's own warm-up steps have no plan.
        plan: StepPlan | None = getattr(step, "partywall_plan", None)
        if plan:
            for arrival in plan.arrivals:
                self._seal(arrival)
            self._hand_over(plan, step)
        output = execute(step)
        if plan and plan.spans:
            names, tables, lengths = self._batch()
            spans = [plan.spans[name] for name in names]
            self._pending = (names, self._check(spans, tables, lengths))
        return output

    def _check(self, spans: list[Span], tables: list[Tensor], lengths: Tensor) -> Verdict:
        back = shortfalls(spans, lengths)
        readings = [
            pool.locate(spans, partial(_slots_in, table, pool.page_size), back)
            for pool, table in zip(self.guard.pools, tables, strict=True)
        ]
        return self.guard.check(spans, readings, lengths)

    def _seal(self, arrival: Arrival) -> None:
        """If any row is missing, none is sealed, and whoever reads them fails."""
        device = self.guard.device
        tables = [to_device([blocks], device) for blocks in arrival.blocks]
        self._check([arrival.span], tables, to_device([arrival.span.stop], device))

    def _hand_over(self, plan: StepPlan, step: Any) -> None:
        for number, pool in enumerate(self.guard.pools):
            fresh = {block: owner for block, (at, owner) in plan.fresh.items() if at == number}
            if fresh:
                blocks = to_device(list(fresh), self.guard.device)
                self.guard.hand_over(pool, blocks, list(fresh.values()))
        # Zeroing them again would erase the marks on their unwritten rows.
        to_zero = step.new_block_ids_to_zero or ()
        step.new_block_ids_to_zero = [block for block in to_zero if block not in plan.fresh]
        if step.kv_cache_block_copies:
            copies = to_device(step.kv_cache_block_copies, self.guard.device)
            for pool in self.guard.pools:
                pool.note_copies(*copies.unbind(1))
        # A network card follows no stream, so a wipe that was still queued could erase its rows.
        if plan.starts_loads:
            torch.get_device_module(self.guard.device).synchronize()

    def _batch(self) -> tuple[list[str], list[Tensor], Tensor]:
        """The step's request ids, and in their order, each group's table and the lengths."""
        runner = self._worker.model_runner
        if self._worker.use_v2_model_runner:
            batch = runner.execute_model_state.input_batch
            return list(batch.req_ids), runner.block_tables.input_block_tables, batch.seq_lens
        batch = runner.input_batch
        tables = [table.block_table.gpu for table in batch.block_table.block_tables]
        return list(batch.req_ids), tables, runner.seq_lens

    def _sample_tokens(self, sample: Callable[[Any], Any], grammars: Any) -> Any:
        def with_the_verdict(output: Any) -> Any:
            output.partywall_violations = {names[i]: k for i, k in verdict.violations().items()}
            return output

        output = sample(grammars)
        if self._pending is None or output is None:
            return output
        names, verdict = self._pending
        self._pending = None
        if not hasattr(output, "get_output"):
            return with_the_verdict(output)
        # With async scheduling, another thread waits for the tokens, and so for the verdict.
        # The reference is weak, since a cycle would keep the step's tensors alive.
        get_output = weakref.WeakMethod(output.get_output)
        output.get_output = lambda: with_the_verdict(get_output()())  # type: ignore[misc]
        return output


def _slots_in(table: Tensor, block_size: int, rows: Rows) -> Tensor:
    blocks = table[rows.requests, rows.positions // block_size]
    return blocks.long() * block_size + rows.positions % block_size


def _refuse_what_is_uncovered(config: Any) -> None:
    """Each moves or writes rows outside the scheduler's plan, or spreads them over ranks."""
    ranks = config.parallel_config
    model = config.model_config
    shares = ranks.decode_context_parallel_size * ranks.prefill_context_parallel_size
    if drafts := config.speculative_config:
        refuse_features({f"speculation by {drafts.method}": drafts.method not in _DRAFT_METHODS})
    if transfer := config.kv_transfer_config:
        # The whole of that buffer is copied in, with whatever it held before.
        staged = transfer.kv_buffer_device == "cpu" and config.device_config.device_type != "cpu"
        refuse_features(
            {
                f"the KV connector {transfer.kv_connector}": transfer.kv_connector
                not in _CONNECTORS,
                "KV that arrives through a buffer on the host": staged,
            }
        )
    refuse_features(
        {
            "pipeline parallelism": ranks.pipeline_parallel_size > 1,
            "context parallelism": shares > 1,
            "a model that is not a decoder": model.is_encoder_decoder
            or model.runner_type != "generate",
        }
    )
