"""The gateway's own cost, beside the LiteLLM proxy's, on an upstream that answers at once."""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.instant_engine import CONTEXT, MODEL
from harness.models import SMALL
from harness.partywall import gateway, upstream
from harness.peers import installed
from harness.processes import free_port, running

BODY = {"model": MODEL, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 8}
ROUNDS = 3
SECONDS = 2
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


async def latencies(server, clients):
    taken = []
    end = time.perf_counter() + SECONDS

    async def client(session):
        while (began := time.perf_counter()) < end:
            async with session.post(f"{server.base_url}/chat/completions", json=BODY) as reply:
                await reply.read()
            taken.append(time.perf_counter() - began)

    headers = {"authorization": f"Bearer {server.keys[0]}"}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
        await asyncio.gather(*(client(session) for _ in range(clients)))
    return taken


def measure(server):
    """The median milliseconds for one client, and the requests a second for many."""
    alone, together = (uvloop.run(latencies(server, clients)) for clients in (1, CLIENTS))
    return 1000 * statistics.median(alone), CLIENTS / statistics.fmean(together)


def main():
    with ExitStack() as stack:
        engine = stack.enter_context(instant_engine())
        table = upstream("vllm", engine, context=CONTEXT)
        starts = {
            "LiteLLM": litellm(engine),
            "Partywall, with `tokenizer`": gateway({MODEL: table | {"tokenizer": SMALL}}),
            "Partywall, counting through the engine": gateway({MODEL: table}),
        }
        servers = {"The upstream alone": engine}
        servers |= {name: stack.enter_context(start) for name, start in starts.items()}
        rounds = [list(map(measure, servers.values())) for _ in range(ROUNDS)]
    medians = [
        list(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)
    ]
    print("| | Milliseconds added | Requests a second | Ratio to LiteLLM |\n|---|---|---|---|")
    for name, (median, rate) in zip(servers, medians, strict=True):
        print(
            f"| {name} | {median - medians[0][0]:.2f} | {rate:,.0f} | {rate / medians[1][1]:.1f} |"
        )


if __name__ == "__main__":
    main()
