"""Time to start, idle CPU, memory, and what a cache hit saves."""

import re
import statistics
import time
from pathlib import Path

import psutil

from benchmarks import loads
from harness.models import LARGE, MIXTURE, SMALL, folder_of
from harness.partywall import partywall
from partywall.engine.families import read_model_spec
from partywall.engine.packing import for_mode, weight_bytes
from partywall.isolation.layout import pages_for

MB = 2**20
STREAMS = 32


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


def report_memory(model, mode):
    """When it is ready, and after a full batch."""
    spec = for_mode(read_model_spec(folder_of(model)), mode)
    weights = weight_bytes(spec, mode) // MB
    cache = STREAMS * pages_for(24 + 8) * spec.layout.f16_per_page * 2 // MB
    with partywall(model, "--weights", mode) as server:
        loading = peak_memory(server) - weights
        loads.streams(server, STREAMS, 24, 8)
        serving = peak_memory(server) - weights - cache
    print(
        f"{model}: weights {weights} MB + {loading} at the peak of loading; "
        f"then weights + cache {cache} + {serving}"
    )


def main():
    for weights in ("bf16", "q8", "w8a8", "w8a8-reduced", "q4"):
        print(weights)
        report_start(weights)
        for model in (SMALL, LARGE, MIXTURE):
            report_memory(model, weights)
        with partywall(SMALL, "--weights", weights) as server:
            report_idle(server)
            report_cache(server)


if __name__ == "__main__":
    main()
