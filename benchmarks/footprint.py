"""Time to start, idle CPU, memory, and what a cache hit saves."""

import re
import statistics
import time
from pathlib import Path

import psutil

from benchmarks import loads
from harness.models import LARGE, SMALL, folder_of
from harness.partywall import partywall
from partywall.engine.architecture import read_architecture
from partywall.engine.weights import weight_bytes
from partywall.isolation.memory import pages_for

MB = 2**20


def report_start(weights):
    def seconds():
        with partywall(SMALL, "--weights", weights) as server:
            return server.seconds_to_start

    print(f"Ready after {statistics.median(seconds() for _ in range(5)):.2f} s")


def report_idle(server):
    process = psutil.Process(server.process.pid)
    time.sleep(2)
    print(f"Idle CPU: {process.cpu_percent(interval=20):.2f}% of a core")


def report_cache(server):
    prompt = loads.random_prompt(2000)
    first, repeat, other = (loads.complete(server, prompt, 1, key).first_token for key in (0, 0, 1))
    print(
        f"First token after 2,000: {first:.3f} s; the tenant's repeat {repeat:.3f} s "
        f"({first / repeat:.0f} times sooner); another tenant's {other:.3f} s"
    )


def peak_memory(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024


def report_loading(model, mode):
    weights = weight_bytes(read_architecture(folder_of(model)), mode) // MB
    with partywall(model, "--weights", mode) as server:
        peak = peak_memory(server)
    print(f"Peak while loading {model}: {peak} MB = weights {weights} + {peak - weights}")


def report_memory(server, mode):
    """After `report_cache` and one round of 32 streams, when what is cached is known."""
    loads.streams(server, 32, 128, 64)
    architecture = read_architecture(folder_of())
    pages = 2 * pages_for(2000) + 32 * pages_for(128 + 64)
    cache = pages * architecture.native_shape().halves_per_page * 2 // MB
    weights = weight_bytes(architecture, mode) // MB
    peak = peak_memory(server)
    print(f"Peak memory: {peak} MB = weights {weights} + cache {cache} + {peak - weights - cache}")


def main():
    for weights in ("bf16", "q8"):
        print(weights)
        report_start(weights)
        for model in (SMALL, LARGE):
            report_loading(model, weights)
        with partywall(SMALL, "--weights", weights) as server:
            report_idle(server)
            report_cache(server)
            report_memory(server, weights)


if __name__ == "__main__":
    main()
