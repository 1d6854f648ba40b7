"""Which replica gets a request."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from tests.support.clients import call, eventually
from tests.support.fleet_stand_ins import Sglang
from tests.support.fleets import in_front

TEXT = "/v1/completions"


def test_a_busy_replica_spills_to_an_idle_one(tiny, tiny_folder):
    async def stall(rank, body):
        while body.get("prompt") == "slow" and is_stalled:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    def ranks_of(prompt):
        return sorted(one.rank for one in engine.served if one.body.get("prompt") == prompt)

    def ask(prompt):
        return call(server, TEXT, {"prompt": prompt, "max_tokens": 1}).status_code

    is_stalled = True
    engine = Sglang(tiny, "--dp 2")
    engine.before = stall
    with (
        in_front(tiny, tiny_folder, [engine], context=640) as server,
        ThreadPoolExecutor(7) as pool,
    ):
        assert [ask("alone") for _ in range(6)] == [200] * 6
        (home,) = set(ranks_of("alone"))
        waiting = [pool.submit(ask, "slow") for _ in range(7)]
        try:
            eventually(lambda: len(ranks_of("slow")) == 7)
        finally:
            is_stalled = False
        assert [one.result() for one in waiting] == [200] * 7
        assert ranks_of("slow").count(home) == 4
        eventually(lambda: not any(one["under_way"] for one in server.view()["replicas"]))
        assert (ask("again"), ranks_of("again")) == (200, [home])
