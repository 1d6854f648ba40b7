"""The gateway's own cost, beside the LiteLLM proxy's, on an upstream that answers at once."""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp
import httpx2
import numpy as np
import uvloop

from benchmarks.instant_engine import CONTEXT, MODEL, PIECES
from harness.installing import installed
from harness.launching import COMMAND
from harness.models import SMALL
from harness.partywall import gateway, tenants_in, upstream
from harness.peers import partywall_at
from harness.postgres import postgres
from harness.processes import Running, free_port, running

BODY = {"model": MODEL, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 8}
PRICE = {"input": "1.40", "cached_input": "0.26", "output": "4.40"}
ALONE = "The upstream alone"
LITELLM = "LiteLLM"
# Short turns, and many, let every row meet the same noise.
SECONDS = 0.5
CLIENTS = 32


@contextmanager
def instant_engine():
    command = [sys.executable, "-m", "benchmarks.instant_engine", port := free_port()]
    with running(command, port, cwd=Path(__file__).parents[1]) as engine:
        engine.keys = ["any"]
        yield engine


@contextmanager
def litellm(engine):
    target = {"model": f"openai/{MODEL}", "api_base": engine.base_url, "api_key": "any"}
    key = "sk-" + "benchmark" * 4
    config = {"model_list": [{"model_name": MODEL, "litellm_params": target}]}
    env = {
        "LITELLM_MASTER_KEY": key,
        "LITELLM_LOG": "ERROR",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump(config, file)
        file.flush()
        command = [installed("litellm") / "venv/bin/litellm", "--config", file.name]
        command += ["--host", "127.0.0.1", "--port", port := free_port()]
        with running(command, port, env=env, ready="/health/liveliness") as server:
            server.keys = [key]
            yield server


async def latencies(server, body, clients, seconds=SECONDS):
    taken = []
    end = time.perf_counter() + seconds

    async def client(session):
        while (began := time.perf_counter()) < end:
            async with session.post(f"{server.base_url}/chat/completions", json=body) as reply:
                await reply.read()
            taken.append(time.perf_counter() - began)

    headers = {"authorization": f"Bearer {server.keys[0]}"}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return taken


class Row(NamedTuple):
    name: str
    server: Running
    body: dict = BODY
    counts_upstream: bool = False


def counts_made_by(engine):
    return httpx2.get(f"{engine.origin}/calls", trust_env=False).json().get("tokenize", 0)


def measure(row, engine):
    """The median milliseconds for one client, and the requests a second for many."""
    before = counts_made_by(engine)
    alone, together = (uvloop.run(latencies(row.server, row.body, n)) for n in (1, CLIENTS))
    counts = counts_made_by(engine) - before
    if counts != (len(alone) + len(together) if row.counts_upstream else 0):
        raise RuntimeError(f"{row.name}: the engine was asked for {counts} counts")
    return 1000 * statistics.median(alone), CLIENTS / statistics.fmean(together)


def our_rows(stack, engine, name, command):
    """Today's have a price and a budget, which an earlier commit may not know of."""
    is_todays = command == COMMAND
    table = upstream("vllm", engine, context=CONTEXT, **({"price": PRICE} if is_todays else {}))
    local = stack.enter_context(gateway({MODEL: table | {"tokenizer": SMALL}}, command=command))
    plain = stack.enter_context(gateway({MODEL: table}, command=command))
    database = stack.enter_context(postgres()).url
    shared = stack.enter_context(gateway({MODEL: table}, command=command, database=database))
    for server, url in [(local, None), (plain, None), (shared, database)] * is_todays:
        with tenants_in(server.data, url) as tenants:
            tenants.change("a", monthly_budget="1000000")
    # With no limit on its reply, even a short prompt must be counted first.
    unlimited = {key: value for key, value in BODY.items() if key != "max_tokens"}
    return [
        Row(f"{name}, with `tokenizer`", local),
        Row(f"{name}, counting through the engine", plain, unlimited, counts_upstream=True),
        Row(f"{name}, for a prompt too short to need counting", plain),
        Row(f"{name}, the same on PostgreSQL", shared),
        Row(
            f"{name}, a stream of {PIECES} pieces",
            plain,
            BODY | {"stream": True, "max_tokens": PIECES},
        ),
    ]


def print_changes(pairs, rounds, upstream_ms):
    """Each turn is compared with the one next to it, since the machine's speed drifts."""
    print("\n| Ratio to the baseline | Milliseconds added | Requests a second |\n|---|---|---|")
    for pair in pairs:
        now, then = (np.array(rounds[row.name]) - [upstream_ms, 0] for row in pair)
        added, rate = np.median(now / then, axis=0)
        print(f"| {pair[0].name} | {added:.3f} | {rate:.3f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--baseline", metavar="COMMIT", help="also run Partywall as it was then")
    parser.add_argument("--no-litellm", action="store_true")
    args = parser.parse_args()
    with ExitStack() as stack:
        engine = stack.enter_context(instant_engine())
        ours = our_rows(stack, engine, "Partywall", COMMAND)
        pairs = [(row,) for row in ours]
        if args.baseline:
            earlier = our_rows(stack, engine, args.baseline, partywall_at(args.baseline))
            pairs = list(zip(ours, earlier, strict=True))
            ours = [row for pair in pairs for row in pair]
        peers = [] if args.no_litellm else [Row(LITELLM, stack.enter_context(litellm(engine)))]
        rows = [Row(ALONE, engine), *peers, *ours]
        rounds = {row.name: [] for row in rows}
        turns = [(row,) for row in rows if row not in ours] + pairs
        for number in range(args.rounds):
            # A server may still be busy after its turn, so no row always follows the same one.
            random.shuffle(turns)
            for row in (row for turn in turns for row in turn[:: (-1) ** number]):
                rounds[row.name].append(measure(row, engine))
    medians = {name: np.median(runs, axis=0) for name, runs in rounds.items()}
    streamed = {row.name for row in rows if row.body.get("stream")}  # the peer's load is not
    print("| | Milliseconds added | Requests a second | Ratio to LiteLLM |\n|---|---|---|---|")
    for name, (median, rate) in medians.items():
        added = median - medians[ALONE][0]
        ratio = f"{rate / medians[LITELLM][1]:.1f}" if peers and name not in streamed else ""
        print(f"| {name} | {added:.2f} | {rate:,.0f} | {ratio} |")
    if args.baseline:
        print_changes(pairs, rounds, medians[ALONE][0])


if __name__ == "__main__":
    main()
