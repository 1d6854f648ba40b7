"""Two hundred clients, a third of whom hang up, on a cache that is far too small."""

import asyncio
import random
import statistics
import time
from collections import Counter
from contextlib import suppress

import aiohttp
import psutil

from harness.partywall import gateway, tenants_in
from partywall.store.store import open_store
from tests.support.clients import eventually, metric, run_path, user
from tests.support.forms import AS_PLACE, ONE_CALL

CLIENTS, TENANTS = 200, [f"t{number}" for number in range(20)]
SETTINGS = [{}, {"cache": "user"}, {"cache": "off"}, {"concurrency": 8}]


def any_request(server, tenant, chance):
    text = "a common start " * chance.choice([0, 10]) + str(chance.random())
    fields = {"stream": chance.random() < 0.5, "user": chance.choice("abc")}
    chat = {"model": "tiny", "messages": user(text), "max_tokens": 70, **fields}
    return chance.choice(
        [
            ("/v1/chat/completions", chat | {"n": 2, "logprobs": True, "max_tokens": 20}),
            ("/v1/chat/completions", chat | {"response_format": AS_PLACE}),
            ("/v1/chat/completions", chat | ONE_CALL),
            (
                "/v1/completions",
                {"model": "tiny", "prompt": text * chance.choice([1, 99]), **fields},
            ),
            ("/v1/responses", {"model": "tiny", "input": text, "max_output_tokens": 20, **fields}),
            (run_path(server, tenant), {"prompt": text, "max_tokens": 20, **fields}),
        ]
    )


async def soak(server, seconds):
    outcomes, memory, end = Counter(), [], time.monotonic() + seconds

    async def client(session, number):
        chance, seat = random.Random(number), number % len(TENANTS)
        headers = {"authorization": f"Bearer {server.keys[seat]}"}
        while time.monotonic() < end:
            path, body = any_request(server, TENANTS[seat], chance)
            outcome = "left"
            with suppress(TimeoutError):
                async with (
                    asyncio.timeout(chance.uniform(0, 1) if number % 3 == 0 else None),
                    session.post(server.origin + path, json=body, headers=headers) as reply,
                ):
                    broke = b'"error":{' in await reply.read() and reply.ok
                    outcome = "broke" if broke else reply.status
            outcomes[outcome] += 1
            await asyncio.sleep(outcome == 429)

    async def watch_memory():
        while time.monotonic() < end:
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 2**20)
            await asyncio.sleep(1)

    limits = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(**limits) as session:
        await asyncio.gather(watch_memory(), *(client(session, n) for n in range(CLIENTS)))
    return outcomes, memory


def test_no_failure_no_lost_page_and_flat_memory(tiny_folder, long):
    model = {"source": tiny_folder, "context": 1024, "cache_mb": 4}
    with gateway({"tiny": model}, "--threads", 1, tenants=(), sentinel=0.01) as server:
        with tenants_in(server.data) as tenants:
            server.keys = [tenants.add(t, **SETTINGS[i % 4]).secret for i, t in enumerate(TENANTS)]
        outcomes, memory = asyncio.run(soak(server, 900 if long else 6))
        fifths = [
            statistics.median(memory[len(memory) * n // 5 :][: len(memory) // 5]) for n in range(5)
        ]
        print(outcomes, "MB by fifths:", [round(size) for size in fifths])
        assert {200, "left"} <= set(outcomes) <= {200, "left", 400, 429}
        assert metric(server, "partywall_state", state="serving") == 1
        assert '"level"' not in server.output()
        assert not long or fifths[-1] <= 1.05 * fifths[1]

        # A quarantine drops every cached page, the sentinel's too, and no page that is leased.
        with open_store(server.data) as store:
            store.models.quarantine("tiny", "primary")
        eventually(lambda: metric(server, "partywall_pages", state="owned") == 0)
