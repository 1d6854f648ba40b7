"""The server's CPU time for a request, among 10 tenants and among 10,000.

The model is tiny, so that what is left is mostly authentication, the ledger and scheduling. Every
request fills pages, in a cache that is always full.
"""

import asyncio
import itertools
import random
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import psutil

from harness.partywall import gateway, tenants_in
from tests.support.tiny import write_tiny_model

COUNTS = (10, 10_000)
ROUNDS = 7
REQUESTS = 2000
CLIENTS = 16


async def send(server, keys, count):
    async def client(session):
        for key in itertools.islice(keys, count // CLIENTS):
            body = {"model": "tiny", "prompt": random.choices(range(256), k=33), "max_tokens": 2}
            headers = {"authorization": f"Bearer {key}"}
            async with session.post(f"{server.base_url}/completions", json=body, headers=headers):
                pass

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))


def microseconds(server, keys):
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    asyncio.run(send(server, keys, REQUESTS))
    return 1e6 * (sum(process.cpu_times()[:2]) - before) / REQUESTS


def main():
    with ExitStack() as stack:
        folder = write_tiny_model(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        model = {"source": folder, "context": 64, "cache_mb": 48, "replay": 0}
        servers = []
        for count in COUNTS:
            server = stack.enter_context(gateway({"tiny": model}, "--threads", 1, tenants=()))
            with tenants_in(server.data) as tenants:
                keys = itertools.cycle([tenants.add(f"t{n}").secret for n in range(count)])
            asyncio.run(send(server, keys, max(COUNTS)))
            servers.append((server, keys))
        rounds = [[microseconds(*one) for one in servers] for _ in range(ROUNDS)]
    costs = list(map(statistics.median, zip(*rounds, strict=True)))
    print("| Tenants | Microseconds for a request | Ratio |\n|---|---|---|")
    for count, cost in zip(COUNTS, costs, strict=True):
        print(f"| {count:,} | {cost:,.0f} | {cost / costs[0]:.2f} |")


if __name__ == "__main__":
    main()
