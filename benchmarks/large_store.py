"""The memory that each page and export takes, with 10,000 tenants and a million ledger entries.

Meanwhile a tenant sends small requests, to a model so tiny that any stall shows.
"""

import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2

from benchmarks.worst_requests import watching_memory
from harness.launching import COMMAND
from harness.partywall import gateway
from partywall.store.journal import JournalBatch
from partywall.store.ledger import Entry
from partywall.store.store import open_store
from partywall.store.usage import UsageKey
from partywall.times import Month
from tests.support.clients import admin, records
from tests.support.tiny import write_tiny_model

TENANTS = 10_000
REQUESTS = 500_000  # each has two entries
DAYS = 28
PAGES = ["/", "/tenants", "/tenant?name=t0", "/ledger", "/ledger?text=nowhere", "/metrics"]


def fill(store):
    """Half of the requests are one tenant's. Returns a key for each tenant."""
    keys = [store.tenants.add(f"t{number}").secret for number in range(TENANTS)]
    tenants = list(store.tenants.snapshot().tenants.values())
    journal = store.new_journal()
    for start in range(0, REQUESTS, 500):
        batch = JournalBatch(start + 1)
        for number in range(start, start + 500):
            tenant = tenants[number // 2 % TENANTS if number % 2 else 0]
            request = {
                "id": f"chatcmpl-{number:032x}",
                "tenant": tenant.id,
                "tenant_id": tenant.id,
            }
            request |= {"model": "m", "role": "primary", "gateway": "gateway:8000"}
            response = {"id": request["id"], "outcome": "finished", "replicas": [], "charged": 9}
            batch.entries += [Entry("request", request), Entry("response", response)]
            day = f"{Month.current()}-{1 + number * DAYS // REQUESTS:02}"
            batch.charges[UsageKey(day, tenant.id, "m")].update(requests=1)
        journal.commit(batch)
    return keys


def waits_during(work, http, key):
    """What the work returned, and the milliseconds that each request took meanwhile."""
    waits = []
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        while not (waits and working.done()):
            waits.append(ask(http, key))
            time.sleep(0.01)
    return working.result(), waits


def ask(http, key):
    began = time.perf_counter()
    body = {"model": "other", "prompt": "a", "max_tokens": 1}
    http.post(
        "/v1/completions", json=body, headers={"authorization": f"Bearer {key}"}
    ).raise_for_status()
    return 1000 * (time.perf_counter() - began)


def megabytes_of_a_command(line, flags):
    command = [*COMMAND, *line.split(), *map(str, flags)]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL) as process,
        watching_memory(process.pid) as samples,
    ):
        if process.wait():
            raise RuntimeError(f"{line} failed")
    return max(samples)


def megabytes_of_a_page(server, path):
    """Beyond what the server held before."""
    with watching_memory(server.process.pid) as samples:
        time.sleep(0.2)
        admin(server, path).raise_for_status()
        time.sleep(0.1)
    return max(samples) - samples[0]


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = {
            "source": write_tiny_model(Path(folder)),
            "context": 64,
            "cache_mb": 8,
            "replay": 0,
        }
        with (
            gateway({"m": model, "other": model}, "--threads", 1, tenants=()) as server,
            httpx2.Client(base_url=server.origin, trust_env=False) as http,
        ):
            with open_store(server.data) as store:
                keys = fill(store)
            for key in keys:  # so that each has its metrics
                ask(http, key)
            incident = records("incident", "open", "m", *server.flags)["id"]
            jobs = {"Nothing": lambda: time.sleep(5) or 0}
            for path in [*PAGES, f"/exposure?id={incident}", f"/incidents/{incident}"]:
                jobs[path] = lambda path=path: megabytes_of_a_page(server, path)
            lines = [
                "ledger export --json",
                "ledger verify",
                "usage --json",
                "usage",
                "tenant list",
            ]
            for line in [
                *lines,
                f"incident report {incident}",
                f"incident report {incident} --json",
            ]:
                jobs[line] = lambda line=line: megabytes_of_a_command(line, server.flags)
            print(f"{len(os.sched_getaffinity(0))} cores\n")
            print("| While | Seconds | MB | Median request, ms | Slowest |\n|---|---|---|---|---|")
            for name, work in jobs.items():
                began = time.monotonic()
                megabytes, waits = waits_during(work, http, keys[0])
                figures = (
                    f"{time.monotonic() - began:.1f} | {megabytes} | {statistics.median(waits):.0f}"
                )
                print(f"| {name} | {figures} | {max(waits):.0f} |", flush=True)


if __name__ == "__main__":
    main()
