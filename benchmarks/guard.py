"""What partywall-guard costs a real engine: its speed with the guard, over its speed without.

They take turns, and the one that waits is frozen, since an idle engine spins. Each round gives one
ratio, so that drift cancels out.
"""

import argparse
import os
import signal
import tempfile
from functools import partial
from statistics import quantiles

from benchmarks import loads
from benchmarks.machine import cpu_name
from harness import peers
from tests.support.clients import call

LOADS = {
    "Prefill, 256 tokens": partial(loads.prefill, length=256),
    "Decode, one stream": partial(loads.decode, length=16, output=16),
    "16 streams, 16 in and 16 out": partial(loads.streams, count=16, length=16, output=16),
}


def speed_of(server, load, waiting):
    os.killpg(waiting.process.pid, signal.SIGSTOP)
    try:
        return load(server)
    finally:
        os.killpg(waiting.process.pid, signal.SIGCONT)


def measure(engine, rounds, only):
    start = partial(getattr(peers, engine), dtype=peers.quickest_dtype())
    with tempfile.TemporaryDirectory() as folder:
        peers.install_the_guard(engine, folder)
        with start() as plain, start(env={"PYTHONPATH": folder}) as guarded:
            for name, load in LOADS.items():
                if only not in name:
                    continue
                ratios = []
                for number in range(-1, rounds):  # the first warms up
                    turns = [(plain, guarded), (guarded, plain)][:: 1 if number % 2 else -1]
                    speeds = {one.port: speed_of(one, load, other) for one, other in turns}
                    ratios.append(speeds[guarded.port] / speeds[plain.port])
                low, middle, high = quantiles(ratios[1:], n=4)
                print(f"| {engine} | {name} | {middle:.3f} | {low:.3f} to {high:.3f} |", flush=True)
            report = call(guarded, "/v1/guard").json()
    if report["uncovered"] or not report["schedulers"][0]["workers"][0]["counters"]["steps"]:
        raise RuntimeError(f"the guard was not at work: {report}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["sglang", "vllm"])
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--only", default="", help="Part of a load's name.")
    options = parser.parse_args()
    print(f"{cpu_name()}\n\n| Engine | Load | Median | Quartiles |\n|---|---|---|---|")
    for name in options.engines:
        measure(name, options.rounds, options.only)
