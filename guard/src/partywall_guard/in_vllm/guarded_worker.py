"""GuardedWorker hooks one vLLM worker. It checks the block tables that the kernels were given."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from partywall_guard.hooks import refuse_features, wrap
from partywall_guard.in_vllm.planner import StepPlan
from partywall_guard.in_vllm.vllm_pools import find_pools
from partywall_guard.self_test import require_sound
from partywall_guard.step import Rows, to_device
from partywall_guard.worker_guard import Verdict, WorkerGuard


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
            self._hand_over(plan, step)
        output = execute(step)
        if plan and plan.spans:
            names, tables, lengths = self._batch()
            spans = [plan.spans[name] for name in names]
            readings = [
                pool.locate(spans, partial(_slots_in, table, pool.page_size))
                for pool, table in zip(self.guard.pools, tables, strict=True)
            ]
            self._pending = (names, self.guard.check(spans, readings, lengths))
        return output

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
    refuse_features(
        {
            "speculative decoding": config.speculative_config,
            "KV connectors or offloading": config.kv_transfer_config,
            "pipeline parallelism": ranks.pipeline_parallel_size > 1,
            "context parallelism": shares > 1,
            "a model that is not a decoder": model.is_encoder_decoder
            or model.runner_type != "generate",
        }
    )
