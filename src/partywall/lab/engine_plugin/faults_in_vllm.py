"""Plants the faults in vLLM's first model runner, which is the one that a CPU uses."""

from typing import Any

from .planter import BAND, SHORT_TRANSFER, Planter, Scheduled, planted, skipped_writes


def install() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    sound_execute = WorkerWrapperBase.execute_model

    def execute_model(self: Any, step: Any) -> Any:
        if not hasattr(self.worker, "faults"):
            self.worker.faults = _RunnerFaults(self.worker.model_runner)
        self.worker.faults.before_step(step)
        if planted() == SHORT_TRANSFER and step.kv_connector_metadata:
            _cut_loads_short(step.kv_connector_metadata, self.vllm_config.cache_config.block_size)
        return sound_execute(self, step)

    WorkerWrapperBase.execute_model = execute_model


def _cut_loads_short(transfers: Any, block_size: int) -> None:
    """NIXL reads only the first block, and says that it has read them all."""
    for load in transfers.reqs_to_recv.values():
        if load.local_block_ids and len(load.local_block_ids[0]) * block_size >= BAND[0]:
            load.local_block_ids = [blocks[:1] for blocks in load.local_block_ids]
            load.remote.block_ids = [blocks[:1] for blocks in load.remote.block_ids]


class _RunnerFaults:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        groups = runner.kv_cache_config.kv_cache_groups
        modules = runner.compilation_config.static_forward_context
        kinds = [type(group.kv_cache_spec).__name__ for group in groups]
        # Rows are moved in the first group that keeps them all.
        self._group = next(i for i, kind in enumerate(kinds) if kind.startswith(("Full", "MLA")))
        group = groups[self._group]
        shape = (runner.kv_cache_config.num_blocks, -1)
        layers = [modules[name].kv_cache.unflatten(0, shape) for name in group.layer_names]
        self._planter = Planter(layers, group.kv_cache_spec.block_size)
        self._step: dict[str, Scheduled] = {}
        self._tables: dict[str, list[int]] = {}
        self._sound_prepare = runner._prepare_inputs
        self._sound_forward = runner._model_forward
        runner._prepare_inputs = self._prepare_inputs
        runner._model_forward = self._model_forward

    def before_step(self, step: Any) -> None:
        self._step = {}
        self._tables = {}
        known = [
            (new.req_id, new.prompt_len, new.num_computed_tokens, new.block_ids[self._group])
            for new in step.scheduled_new_reqs
        ]
        cached = step.scheduled_cached_reqs
        for index, name in enumerate(cached.req_ids):
            state = self._runner.requests[name]
            pages = [] if name in cached.resumed_req_ids else state.block_ids[self._group]
            more = cached.new_block_ids[index][self._group] if cached.new_block_ids[index] else []
            known.append(
                (name, state.num_prompt_tokens, cached.num_computed_tokens[index], pages + more)
            )
        for name, prompt_tokens, start, pages in known:
            one = Scheduled(name, prompt_tokens, start, start + step.num_scheduled_tokens[name])
            self._step[name] = one
            self._tables[name] = self._planter.before_step(one, pages)

    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        batch = self._runner.input_batch
        table = batch.block_table[self._group].block_table.np
        for name, pages in self._tables.items():
            table[batch.req_id_to_index[name], : len(pages)] = pages
        return self._sound_prepare(*args, **kwargs)

    def _model_forward(self, *args: Any, **kwargs: Any) -> Any:
        from vllm.forward_context import get_forward_context

        batch = [self._step[name] for name in self._runner.input_batch.req_ids]
        slots_by_layer = get_forward_context().slot_mapping
        for layer, (name, slots) in enumerate(list(slots_by_layer.items())):
            if skipped := skipped_writes(batch, layer, len(slots_by_layer)):
                slots_by_layer[name] = slots.index_fill(0, slots.new_tensor(skipped), 0)
        return self._sound_forward(*args, **kwargs)
