"""What partywall-guard costs a real engine: its speed with the guard, over its speed without.

Both run side by side, and take turns. Each round gives one ratio, so that drift cancels out.
"""

import argparse
import tempfile
from functools import partial
from statistics import quantiles

from benchmarks import loads
from benchmarks.machine import cpu_name, has_bf16
from harness import peers
from tests.support.clients import call

LOADS = {
    "Prefill, 512 tokens": partial(loads.prefill, length=512),
    "Decode, one stream": partial(loads.decode, length=16, output=32),
    "16 streams, 128 in and 32 out": partial(loads.streams, count=16, length=128, output=32),
}


def measure(engine, rounds):
    start = partial(getattr(peers, engine), dtype="bfloat16" if has_bf16() else "float32")
    with tempfile.TemporaryDirectory() as folder:
        peers.install_the_guard(engine, folder)
        with start() as plain, start(env={"PYTHONPATH": folder}) as guarded:
            for name, load in LOADS.items():
                ratios = []
                for number in range(-1, rounds):  # the first warms up
                    order = [plain, guarded] if number % 2 else [guarded, plain]
                    speeds = {server.port: load(server) for server in order}
                    ratios.append(speeds[guarded.port] / speeds[plain.port])
                low, middle, high = quantiles(ratios[1:], n=4)
                print(f"| {engine} | {name} | {middle:.3f} | {low:.3f} to {high:.3f} |", flush=True)
            report = call(guarded, "/v1/guard").json()
    if report["uncovered"] or not report["schedulers"][0]["workers"][0]["counters"]["steps"]:
        raise RuntimeError(f"the guard was not at work: {report}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["sglang", "vllm"])
    parser.add_argument("--rounds", type=int, default=16)
    options = parser.parse_args()
    print(f"{cpu_name()}\n\n| Engine | Load | Median | Quartiles |\n|---|---|---|---|")
    for name in options.engines:
        measure(name, options.rounds)
