"""Two hundred clients, a third of whom hang up, on a cache that is far too small."""

import asyncio
import itertools
import random
import re
import signal
import time
from collections import Counter
from contextlib import contextmanager, suppress

import aiohttp
import numpy as np
import psutil
import pytest

from harness.partywall import altered, gateway, tenants_in
from partywall.store.store import open_store
from tests.support.clients import admin, eventually, metric, run_path, user
from tests.support.forms import AS_PLACE, ONE_CALL

CLIENTS = 200
TENANTS = [f"t{number}" for number in range(20)]
SETTINGS = [{}, {"cache": "user"}, {"cache": "off"}, {"concurrency": 8}]
MOST_OBJECTS_KEPT = 2
COUNT = r"(\d+) live objects"
COUNTS_ON_A_SIGNAL = """
import gc, signal
def count(*_):
    gc.collect()
    print(len(gc.get_objects()), "live objects", flush=True)
signal.signal(signal.SIGUSR1, count)
"""
KEEPS_EVERY_JOB = """
from partywall.gateway.meter import Meter
kept = []
Meter.count = lambda self, tenant, job, *_: kept.append(job)
"""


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


async def soak(server, rounds, seconds=0):
    """Each client sends this many requests, or goes on for this long if that is more."""
    outcomes = Counter()
    end = time.monotonic() + seconds

    async def client(session, number):
        chance = random.Random()
        seat = number % len(TENANTS)
        headers = {"authorization": f"Bearer {server.keys[seat]}"}
        for sent in itertools.count():
            if sent >= rounds and time.monotonic() > end:
                return
            path, body = any_request(server, TENANTS[seat], chance)
            outcome = "left"
            with suppress(TimeoutError):
                async with (
                    asyncio.timeout(chance.uniform(0, 0.5) if number % 3 == 0 else None),
                    session.post(server.origin + path, json=body, headers=headers) as reply,
                ):
                    broke = b'"error":{' in await reply.read() and reply.ok
                    outcome = "broke" if broke else reply.status
            outcomes[outcome] += 1
            await asyncio.sleep(outcome == 429)

    limits = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(**limits) as session:
        await asyncio.gather(*(client(session, number) for number in range(CLIENTS)))
    return outcomes


@contextmanager
def soak_server(folder, planted=""):
    model = {"source": folder, "context": 1024, "cache_mb": 4}
    options = {"tenants": (), "sentinel": 0.01, "command": altered(COUNTS_ON_A_SIGNAL + planted)}
    with gateway({"tiny": model}, "--threads", 1, **options) as server:
        with tenants_in(server.data) as tenants:
            server.keys = [tenants.add(t, **SETTINGS[i % 4]).secret for i, t in enumerate(TENANTS)]
        yield server


def live_objects(server):
    """With the tenants' caches emptied, since how full they are varies."""
    with tenants_in(server.data) as tenants:
        for name in TENANTS:
            tenants.purge(name)
    eventually(lambda: not any(f">{name} " in admin(server, "/state").text for name in TENANTS))
    counts = len(re.findall(COUNT, server.output()))
    server.process.send_signal(signal.SIGUSR1)
    return int(eventually(lambda: re.findall(COUNT, server.output())[counts:])[0])


def objects_kept_for_each_request(server, rounds, seconds=0):
    """Unlike resident memory, this is steady enough to show a leak within seconds."""
    outcomes = asyncio.run(soak(server, rounds))
    before = live_objects(server)
    later = asyncio.run(soak(server, rounds, seconds))
    kept = (live_objects(server) - before) / later.total()
    print(outcomes + later, f"{kept:.2f} objects kept for each request")
    assert {200, "left"} <= set(outcomes + later) <= {200, "left", 400, 429}
    return kept


async def resident_mb_by_fifths(server, seconds):
    """In one unbroken run, since a pause would let a growing backlog drain."""
    load = asyncio.create_task(soak(server, 1, seconds))
    sizes = []
    for _ in range(seconds):
        await asyncio.sleep(1)
        sizes.append(psutil.Process(server.process.pid).memory_info().rss >> 20)
    assert set(await load) <= {200, "left", 400, 429}
    return [int(np.median(fifth)) for fifth in np.array_split(sizes, 5)]


def test_no_failure_no_lost_page_and_flat_memory(tiny_folder, long):
    with soak_server(tiny_folder) as server:
        assert objects_kept_for_each_request(server, 2, 180 if long else 0) < MOST_OBJECTS_KEPT
        if long:  # only this sees a leak in native memory
            fifths = asyncio.run(resident_mb_by_fifths(server, 900))
            print("MB by fifths:", fifths)
            # The first is warm-up: the sentinel's last lane starts after six minutes.
            assert fifths[-1] <= 1.05 * fifths[1]
        assert metric(server, "partywall_state", state="serving") == 1
        assert '"level"' not in server.output()

        # A quarantine drops every cached page, the sentinel's too, and no page that is leased.
        with open_store(server.data) as store:
            store.models.quarantine("tiny", "primary")
        eventually(lambda: metric(server, "partywall_pages", state="owned") == 0)


@pytest.mark.long
def test_the_soak_would_see_a_server_that_kept_its_jobs(tiny_folder):
    with soak_server(tiny_folder, KEEPS_EVERY_JOB) as server:
        assert objects_kept_for_each_request(server, 1) > MOST_OBJECTS_KEPT
