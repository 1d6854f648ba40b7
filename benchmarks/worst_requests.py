"""Eight tenants each send the worst requests that the limits allow, and a ninth is timed.

The memory is the most that the server and its children held, beyond the weights. It includes
the cache, which is the least that holds one context.
"""

import asyncio
import itertools
import json
import multiprocessing
import os
import random
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

import aiohttp
import psutil

from benchmarks import loads
from benchmarks.fairness import chat, first_token, floods
from benchmarks.machine import cpu_name
from harness.models import SMALL, folder_of
from harness.partywall import partywall
from partywall.engine.families import read_model_spec
from partywall.engine.packing import weight_bytes

CACHE_MB = 192
FLOODS = 8
CROWD = 200
SECONDS_BETWEEN_A_CROWDS_REQUESTS = 9
SECONDS_TO_BUILD_UP = 20


def worst_bodies(server):
    """Makers of a route and a body. Each tenant keeps one of every kind under way."""

    def text(**fields):
        return json.dumps({"model": server.model, **fields}, separators=(",", ":")).encode()

    usual = floods(server)
    unknown = [text(**{f"{n:x}": 0 for n in range(count)}) for count in (190_000, 700_000)]
    large = [text(prompt="\U0001f30d" + "a" * 8_000_000), text(prompt=[1000] * 1_000_000)]
    scored = {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    return [
        *(("chat/completions", make) for make in usual.values()),
        ("completions", lambda: random.choice(unknown + large)),
        (
            "completions",
            lambda: text(prompt=loads.random_prompt(1500), echo=True, n=8, logprobs=20),
        ),
        ("chat/completions", lambda: chat(server, "Go on.", n=128, max_tokens=96, **scored)),
    ]


async def post(session, url, key, data, outcomes):
    try:
        async with session.post(
            url, data=data, headers={"authorization": f"Bearer {key}"}
        ) as reply:
            async for _ in reply.content.iter_any():
                pass
        outcomes.append(reply.status)
    except aiohttp.ClientError as error:
        outcomes.append(type(error).__name__)


@contextmanager
def in_another_process(clients):
    """`clients(session, outcomes)` gives coroutines. Yields a count of how their requests ended."""

    async def run():
        outcomes = []
        options = {"timeout": aiohttp.ClientTimeout(), "connector": aiohttp.TCPConnector(limit=0)}
        async with aiohttp.ClientSession(**options) as session:
            running = asyncio.gather(*clients(session, outcomes))
            await asyncio.to_thread(stop.wait)
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
        results.put(Counter(outcomes))

    forking = multiprocessing.get_context("fork")
    stop = forking.Event()
    results = forking.SimpleQueue()
    (process := forking.Process(target=lambda: asyncio.run(run()))).start()
    yield (endings := Counter())
    stop.set()
    endings.update(results.get())
    process.join()


def flooding(server):
    async def client(session, outcomes, key, route, make):
        while True:
            await post(session, f"{server.base_url}/{route}", key, make(), outcomes)
            await asyncio.sleep(1)  # as Retry-After asks; the clients share the server's cores

    each = list(itertools.product(server.keys[2 : 2 + FLOODS], worst_bodies(server)))
    return in_another_process(lambda *both: [client(*both, key, *kind) for key, kind in each])


def a_crowd(server, count):
    async def client(session, outcomes, key):
        await asyncio.sleep(random.uniform(0, SECONDS_BETWEEN_A_CROWDS_REQUESTS))
        while True:
            body = json.dumps({"model": server.model, "prompt": "Hello", "max_tokens": 1})
            await post(session, f"{server.base_url}/completions", key, body, outcomes)
            await asyncio.sleep(SECONDS_BETWEEN_A_CROWDS_REQUESTS)

    keys = server.keys[2 + FLOODS :][:count]
    return in_another_process(lambda *both: [client(*both, key) for key in keys])


@contextmanager
def watching_memory(pid):
    """Yields a list of megabytes, sampled twenty times a second."""
    samples = []
    done = threading.Event()

    def watch():
        parent = psutil.Process(pid)
        while not done.wait(0.05):
            with suppress(psutil.Error):
                family = [parent, *parent.children()]
                samples.append(sum(one.memory_info().rss for one in family) >> 20)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def main():
    weights = weight_bytes(read_model_spec(folder_of(SMALL)), "bf16") >> 20
    names = [f"t{number}" for number in range(2 + FLOODS + CROWD)]
    print(f"{cpu_name()}, {len(os.sched_getaffinity(0))} cores\n")
    print("| Other tenants | Quiet, ms | Flooded, ms | Ratio | MB | The floods' answers |")
    print("|---|---|---|---|---|---|")
    for count in (0, CROWD):
        with (
            partywall(SMALL, "--cache-mb", CACHE_MB, tenants=names) as server,
            a_crowd(server, count),
        ):
            time.sleep(SECONDS_BETWEEN_A_CROWDS_REQUESTS if count else 0)
            with watching_memory(server.process.pid) as samples:
                before = first_token(server)
                with flooding(server) as answers:
                    time.sleep(SECONDS_TO_BUILD_UP)
                    flooded = first_token(server)
            time.sleep(10)
            quiet = (before + first_token(server)) / 2
        figures = f"{quiet:.0f} | {flooded:.0f} | {flooded / quiet:.2f} | {max(samples) - weights}"
        print(f"| {count} | {figures} | {dict(answers)} |", flush=True)


if __name__ == "__main__":
    main()
