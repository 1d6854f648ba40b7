"""One tenant's time to its first token: on a quiet server, and while another floods it."""

import asyncio
import json
import multiprocessing
import os
import random
import statistics
import time
from collections import Counter

import aiohttp

from benchmarks import loads
from harness.partywall import partywall

PROMPT_TOKENS = 64
REQUESTS = 30
CLIENTS_OF_EACH_KIND = 4


def chat(server, text, **fields):
    messages = [{"role": "user", "content": text}]
    return json.dumps({"model": server.model, "messages": messages, "max_tokens": 32, **fields})


def floods(server):
    """By name, a maker of bodies. The large ones are made once, to spare the shared cores."""
    field = {"type": "string", "pattern": "^([a-f]{1,9}[0-9]{2,20}|x{3,40}-){2,12}$"}
    names = [f"field_{number}" for number in range(2000)]
    schema = {"type": "object", "properties": dict.fromkeys(names, field), "required": names[::2]}
    wanted = {"type": "json_schema", "json_schema": {"name": "heavy", "schema": schema}}
    heavy = chat(server, "Fill it in.", response_format=wanted).encode()
    large = [
        chat(server, "word " * 1_200_000).encode(),
        chat(server, "", messages=[{"role": "user", "content": "word " * 130}] * 9000).encode(),
        chat(server, "a b " * 150_000, metadata={"padding": "x" * 5_400_000}).encode(),
    ]
    return {
        "long prompts": lambda: chat(server, f"{random.random()} " + "word " * 4000),
        "6 MB bodies": lambda: random.choice(large),
        "heavy schemas": lambda: heavy,
    }


async def flood(url, key, makers, outcomes, stop):
    async def client(session, name, make):
        while True:
            async with session.post(url, data=make()) as reply:
                await reply.read()
            outcomes.put(f"{name}: {reply.status}")

    headers = {"authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout()) as session:
        clients = [client(session, *kind) for kind in [*makers.items()] * CLIENTS_OF_EACH_KIND]
        running = asyncio.gather(*clients)
        await asyncio.to_thread(stop.wait)
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


def first_token(server):
    times = []
    for _ in range(REQUESTS):
        times.append(loads.complete(server, loads.random_prompt(PROMPT_TOKENS), 4, 1).first_token)
        time.sleep(random.uniform(0.2, 0.8))
    return 1000 * statistics.median(times)


def under(server, makers):
    forking = multiprocessing.get_context("fork")
    outcomes = forking.SimpleQueue()
    stop = forking.Event()
    arguments = f"{server.base_url}/chat/completions", server.keys[0], makers, outcomes, stop
    (flooder := forking.Process(target=lambda: asyncio.run(flood(*arguments)))).start()
    time.sleep(3)
    median = first_token(server)
    stop.set()
    flooder.join()
    return median, Counter(iter(lambda: None if outcomes.empty() else outcomes.get(), None))


def main():
    print(f"{len(os.sched_getaffinity(0))} cores")
    with partywall() as server:
        quiet = first_token(server)
        makers = floods(server)
        print("| Flood | Median milliseconds | Ratio | The flood's answers |\n|---|---|---|---|")
        print(f"| None | {quiet:.0f} | 1.00 | |", flush=True)
        for name in [*makers, "all three"]:
            median, answers = under(server, {name: makers[name]} if name in makers else makers)
            print(f"| {name} | {median:.0f} | {median / quiet:.2f} | {dict(answers)} |", flush=True)


if __name__ == "__main__":
    main()
