"""Partywall beside a natively built llama-server: the same weights and threads, turn about."""

import argparse
import re
import statistics
from contextlib import ExitStack
from pathlib import Path

from benchmarks import loads
from harness.models import SMALL, folder_of
from harness.partywall import partywall
from harness.peers import llamacpp
from partywall.engine.architecture import read_architecture
from partywall.engine.host import usable_cores
from partywall.engine.weights import weight_bytes
from partywall.isolation.memory import pages_for

MB = 2**20
ONE_SLOT = ["--parallel", 1, "--ctx-size", 8192]
MANY_SLOTS = ["--parallel", 32, "--ctx-size", 32 * 256, "--no-kv-unified"]
LOADS = {
    "Prefill, 512 tokens": (ONE_SLOT, lambda server: loads.prefill(server, 512)),
    "Decode, one stream": (ONE_SLOT, lambda server: loads.decode(server, 16, 128)),
    "32 streams, 128 in and 64 out": (
        MANY_SLOTS,
        lambda server: loads.streams(server, 32, 128, 64),
    ),
    "Prefill, 4,096 tokens": (ONE_SLOT, lambda server: loads.prefill(server, 4096)),
    "Decode after 4,096 tokens": (ONE_SLOT, lambda server: loads.decode(server, 4096, 64)),
}


def compare(ours, slots, load, args):
    """Median speeds. llama.cpp gets the better of flash attention on and off."""
    with ExitStack() as stack:
        flags = [*slots, "--threads", args.threads, "--cache-ram", 0, "--flash-attn"]
        native = {"model": args.model, "build": "llamacpp-native", "weights": "bf16"}
        peers = [stack.enter_context(llamacpp(*flags, on, **native)) for on in ("on", "off")]
        servers = [ours, *peers]
        for server in servers:
            loads.decode(server, 64, 8)
        rounds = [[load(server) for server in servers] for _ in range(args.rounds)]
    our_speed, *peer_speeds = map(statistics.median, zip(*rounds, strict=True))
    return our_speed, max(peer_speeds)


def report_cache(server):
    prompt = loads.random_prompt(2000)
    first, repeat, other = (loads.complete(server, prompt, 1, key).first_token for key in (0, 0, 1))
    print(
        f"First token after 2,000: {first:.3f} s; the tenant's repeat {repeat:.3f} s "
        f"({first / repeat:.0f} times sooner); another tenant's {other:.3f} s"
    )


def report_memory(server, model):
    """After `report_cache` and one round of 32 streams, when what is cached is known."""
    loads.streams(server, 32, 128, 64)
    architecture = read_architecture(folder_of(model))
    pages = 2 * pages_for(2000) + 32 * pages_for(128 + 64)
    cache = pages * architecture.native_shape().halves_per_page * 2 // MB
    weights = weight_bytes(architecture) // MB
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024
    print(f"Peak memory: {peak} MB = weights {weights} + cache {cache} + {peak - weights - cache}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="run the loads whose names match this pattern")
    args = parser.parse_args()

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{cpu[1] if cpu else 'Unknown CPU'}, {args.threads} threads")
    with partywall(args.model, "--threads", args.threads) as ours:
        print(ours.output().splitlines()[0])
        report_cache(ours)
        report_memory(ours, args.model)
        print("\n| Tokens a second | Partywall | llama.cpp | Ratio |\n|---|---|---|---|")
        for name, (slots, load) in LOADS.items():
            if re.search(args.only, name):
                speed, peer = compare(ours, slots, load, args)
                print(f"| {name} | {speed:.0f} | {peer:.0f} | {speed / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
