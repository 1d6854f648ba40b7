"""What replay and the sentinel cost at their defaults: one server with them and one without.

Both run at once, each on its own cores, so they meet the same noise and the sentinel's clock runs
true. They swap cores after every turn.
"""

import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks import loads
from harness.models import SMALL
from harness.partywall import gateway
from partywall.store.store import open_store

TURNS = 8
SECONDS_IN_A_TURN = 30
LOADS = {
    "32 streams": lambda server: loads.streams(server, 32, 128, 64),
    "Prefill, 512 tokens": lambda server: loads.prefill(server, 512),
}


def pin(server, cores):
    for thread in psutil.Process(server.process.pid).threads():
        os.sched_setaffinity(thread.id, cores)


def keep_busy(server, load):
    speeds = []
    end = time.monotonic() + SECONDS_IN_A_TURN
    while time.monotonic() < end:
        speeds.append(load(server))
    return speeds


def main():
    cores = sorted(os.sched_getaffinity(0))
    half = len(cores) // 2
    halves = [cores[:half], cores[half : 2 * half]]
    flags = ["--threads", half]
    speeds = {name: ([], []) for name in LOADS}
    with (
        gateway({SMALL: {}}, *flags, sentinel=0.01) as watched,
        gateway({SMALL: {"replay": 0}}, *flags, sentinel=0) as bare,
        ThreadPoolExecutor(2) as clients,
    ):
        for _ in range(TURNS):
            halves.reverse()
            list(map(pin, (watched, bare), halves))
            for name, load in LOADS.items():
                turn = clients.map(keep_busy, (watched, bare), (load, load))
                for so_far, more in zip(speeds[name], turn, strict=True):
                    so_far += more
        with open_store(watched.data) as store:
            kinds = [entry.kind for entry in store.ledger.entries()]
    print(", ".join(f"{kinds.count(kind)} {kind}s" for kind in ("request", "replay", "probe")))
    print("| Tokens a second | Watched | Not watched | Ratio |\n|---|---|---|---|")
    for name, both in speeds.items():
        ours, theirs = map(statistics.harmonic_mean, both)
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.3f} |")


if __name__ == "__main__":
    main()
