"""How PostgreSQL bears four gateways beside one, and how long they wait for each other's locks."""

import argparse
import asyncio
import json
import statistics
import subprocess
from collections import Counter, defaultdict
from contextlib import ExitStack
from typing import NamedTuple

import psycopg
import uvloop

from benchmarks.gateway import BODY, instant_engine, latencies
from benchmarks.instant_engine import CONTEXT, MODEL
from harness.launching import COMMAND
from harness.partywall import gateway, upstream
from harness.peers import partywall_at
from harness.postgres import postgres

GATEWAYS = 4
SECONDS = 2
BUSY_SESSIONS = """
    SELECT wait_event_type FROM pg_stat_activity
    WHERE backend_type = 'client backend' AND state != 'idle' AND pid != pg_backend_pid()
"""


class Load(NamedTuple):
    name: str
    clients: int  # of each gateway
    tenant: str
    commit_ms: int = 0


LOADS = [
    Load("16 clients each", 16, "free"),
    Load("The same, all under one tenant's quota", 16, "held"),
    # The store is then the limit, however few the cores.
    Load("2 clients each, and a commit takes 10 ms", 2, "free", 10),
]


class Fleet:
    def __init__(self, stack, engine, command):
        self.database = stack.enter_context(postgres())
        self.database.set("commit_siblings", "0")
        models = {MODEL: upstream("vllm", engine, context=CONTEXT)}
        settings = {"database": self.database.url, "command": command, "tenants": ()}
        self.gateways = [stack.enter_context(gateway(models, **settings)) for _ in range(GATEWAYS)]
        add = [*command, "tenant", "add", "--json", *self.gateways[0].flags]
        self.keys = {
            name: json.loads(subprocess.check_output([*add, name, *flags]))["key"]
            for name, flags in (("free", []), ("held", ["--rpm", "100000000"]))
        }

    async def measure(self, load, count):
        """Requests a second, and samples of what the busy sessions were waiting for."""
        self.database.set("commit_delay", str(1000 * load.commit_ms))
        for server in self.gateways:
            server.keys = [self.keys[load.tenant]]
        waits = Counter()
        async with await psycopg.AsyncConnection.connect(self.database.url, autocommit=True) as db:
            turns = (latencies(one, BODY, load.clients, SECONDS) for one in self.gateways[:count])
            working = asyncio.gather(*turns)
            while not working.done():
                waits.update(kind for (kind,) in await (await db.execute(BUSY_SESSIONS)).fetchall())
                await asyncio.sleep(0.02)
        return sum(load.clients / statistics.fmean(taken) for taken in working.result()), waits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--baseline", metavar="COMMIT", help="also run Partywall as it was then")
    args = parser.parse_args()
    builds = {"Partywall": COMMAND}
    if args.baseline:
        builds[args.baseline] = partywall_at(args.baseline)
    rates = defaultdict(list)
    waits = defaultdict(Counter)
    with ExitStack() as stack:
        engine = stack.enter_context(instant_engine())
        fleets = {name: Fleet(stack, engine, command) for name, command in builds.items()}
        turns = [(load, name, n) for load in LOADS for name in fleets for n in (1, GATEWAYS)]
        for _ in range(args.rounds):
            for load, name, count in turns:
                rate, seen = uvloop.run(fleets[name].measure(load, count))
                rates[load, name, count].append(rate)
                waits[load, name, count] += seen
            turns.reverse()  # so that drift favours nobody
    print(f"| Load | Build | One gateway | {GATEWAYS} | Ratio | Waiting on locks |")
    print("|---" * 6 + "|")
    for load in LOADS:
        for name in builds:
            one, all_ = (statistics.median(rates[load, name, count]) for count in (1, GATEWAYS))
            seen = waits[load, name, GATEWAYS]
            figures = (
                f"{one:,.0f} | {all_:,.0f} | {all_ / one:.2f} | {seen['Lock'] / seen.total():.1%}"
            )
            print(f"| {load.name} | {name} | {figures} |")


if __name__ == "__main__":
    main()
