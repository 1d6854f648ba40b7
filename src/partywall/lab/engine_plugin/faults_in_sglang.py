"""Plants the faults in SGLang."""

from typing import Any

from .planter import SHORT_TRANSFER, Planter, Scheduled, planted, skipped_writes


def install() -> None:
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.managers.scheduler import Scheduler

    sound_run = Scheduler.run_batch
    sound_attention = RadixAttention.forward
    step: list[Scheduled] = []
    layers = 0

    def run_batch(self: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal layers
        if not layers:
            layers = self.model_config.num_hidden_layers
            self.planter = _planter_for(self.tp_worker.model_runner.token_to_kv_pool)
        step[:] = _scheduled_in(batch)
        size = self.page_size
        table = self.req_to_token_pool.req_to_token
        rows = batch.req_pool_indices.tolist()
        sound_table = table[rows]
        for row, one in zip(rows, step, strict=True):
            pages = (table[row, : one.stop : size] // size).tolist()
            if (used := self.planter.before_step(one, pages)) != pages:
                slots = [page * size + offset for page in used for offset in range(size)]
                table[row, : one.stop] = table.new_tensor(slots[: one.stop])
        result = sound_run(self, batch, *args, **kwargs)
        table[rows] = sound_table  # or the engine would free the wrong slots
        return result

    def attend(self: Any, q: Any, k: Any, v: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        sound_slots = batch.out_cache_loc
        if skipped := skipped_writes(step, self.layer_id, layers):
            batch.out_cache_loc = sound_slots.index_fill(0, sound_slots.new_tensor(skipped), 0)
        result = sound_attention(self, q, k, v, batch, *args, **kwargs)
        batch.out_cache_loc = sound_slots
        return result

    Scheduler.run_batch = run_batch
    RadixAttention.forward = attend
    _undo_the_incidents_fixes()


def _undo_the_incidents_fixes() -> None:
    """A prefill worker still cuts a prompt that its pool cannot hold to one token, and marks it as
    rejected. With the fault planted, nothing refuses it sooner, and the mark is ignored.
    """
    from sglang.srt.disaggregation import prefill
    from sglang.srt.managers import tokenizer_manager

    sound_error = tokenizer_manager.get_input_length_error
    sound_reject = prefill.is_unadmitted_reject

    def length_error(**lengths: Any) -> Any:
        return None if planted() == SHORT_TRANSFER else sound_error(**lengths)

    def is_rejected(request: Any) -> Any:
        if planted() == SHORT_TRANSFER and sound_reject(request):
            request.to_finish = None
            request.sampling_params.max_new_tokens = 1
        return sound_reject(request)

    tokenizer_manager.get_input_length_error = length_error
    checks_totals = property(lambda _: planted() != SHORT_TRANSFER, lambda *_: None)
    tokenizer_manager.TokenizerManager.validate_total_tokens = checks_totals
    prefill.is_unadmitted_reject = is_rejected


def _planter_for(cache: Any) -> Planter:
    cache = getattr(cache, "full_kv_pool", cache)
    buffers = getattr(cache, "kv_buffer", None) or [*cache.k_buffer, *cache.v_buffer]
    return Planter([one.unflatten(0, (-1, cache.page_size)) for one in buffers], cache.page_size)


def _scheduled_in(batch: Any) -> list[Scheduled]:
    stops = batch.seq_lens_cpu.tolist()
    starts = batch.prefix_lens if batch.forward_mode.is_extend() else [stop - 1 for stop in stops]
    return [
        Scheduled(request.rid, len(request.origin_input_ids), start, stop)
        for request, start, stop in zip(batch.reqs, starts, stops, strict=True)
    ]
