"""Which inputs share each batch. An input's token is the number of the job that it is from."""

import asyncio

import numpy as np
import pytest

from partywall.engine.pooling.encoder_tokenizer import EncoderInput
from partywall.errors import RequestError
from partywall.runtimes.embedded.encoder_batcher import BATCH_TOKENS, EncoderBatcher, EncoderWork


class Recording:
    def __init__(self):
        self.batches = []
        self.after_a_batch = lambda: None

    def run(self, inputs, pooling):
        self.batches.append([one.tokens[0] for one in inputs])
        self.after_a_batch()
        return np.array([one.tokens[:1] for one in inputs], np.float32)


def work(tenant, number, inputs, tokens=16, **options):
    return EncoderWork(tenant, [EncoderInput([number] * tokens, [0] * tokens)] * inputs, **options)


def batches_of(works, background=(), meanwhile=None):
    """`meanwhile` is given the batcher, after each batch."""
    model = Recording()

    async def run():
        batcher = EncoderBatcher(model)
        if meanwhile:
            post = asyncio.get_running_loop().call_soon_threadsafe
            model.after_a_batch = lambda: post(meanwhile, batcher, len(model.batches))
        jobs = [batcher.run(one, in_the_background=one in background) for one in works]
        results = asyncio.gather(*jobs)
        running = asyncio.create_task(batcher.keep_running())
        try:
            for one, rows in zip(works, await results, strict=True):
                assert [row[0] for row in rows] == [given.tokens[0] for given in one.inputs]
        finally:
            running.cancel()

    asyncio.run(run())
    return model.batches


def test_a_flood_delays_neither_another_tenant_nor_its_own_query():
    batches = batches_of([work("a", 1, 500), work("b", 2, 1), work("a", 3, 1)])
    assert {2, 3} <= set(batches[0])
    assert max(map(len, batches)) == BATCH_TOKENS // 16


def test_tenants_share_by_tokens_however_many_jobs_they_have():
    long_ones = [work("a", 1, 5, tokens=128) for _ in range(20)]
    order = [job for batch in batches_of([*long_ones, work("b", 2, 800)]) for job in batch][:450]
    assert (order.count(1) * 128, order.count(2) * 16) == (6400, 6400)


def test_a_tenant_that_comes_late_has_saved_up_nothing():
    late = []

    def arrive(batcher, batches):
        if batches == 20:
            late.append(asyncio.ensure_future(batcher.run(work("b", 2, 100))))

    shared = [batch for batch in batches_of([work("a", 1, 600)], meanwhile=arrive) if 2 in batch]
    assert all(batch.count(1) >= 7 for batch in shared)
    assert sum(batch.count(2) for batch in shared) == 100


def test_replays_run_alone_and_take_little_from_a_busy_engine():
    replay = work("b", 2, 100, alone=True)
    batches = batches_of([work("a", 1, 1000), replay], background=[replay])
    busy = batches[: max(n for n, batch in enumerate(batches) if 1 in batch)]
    assert 20 <= busy.count([2]) <= 31
    assert all(batch == [2] for batch in batches if 2 in batch)


def test_inputs_that_pool_differently_never_share_a_batch():
    batches = batches_of([work("a", 1, 3), work("b", 2, 3, mode="cls")])
    assert all(len(set(batch)) == 1 for batch in batches)


def test_a_wipe_ends_what_is_waiting():
    flood = work("a", 1, 500)
    with pytest.raises(RequestError, match="stopped serving"):
        batches_of([flood], meanwhile=lambda batcher, _: batcher.fail_everything())
    assert flood.taken == BATCH_TOKENS // 16
