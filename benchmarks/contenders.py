"""The servers that are compared, each on its best settings, with the same weights and threads."""

import argparse
import os
import signal
import statistics
import time
from contextlib import ExitStack, contextmanager

from benchmarks import loads
from harness.models import SMALL
from harness.partywall import gateway
from harness.peers import llamacpp, vllm
from partywall.engine.host import choose_kernels, usable_cores

OURS, LLAMACPP, VLLM = "Partywall", "llama.cpp", "vLLM"
CONTEXT = 8192
# Or a peer would share its cores with the replays that Partywall leaves for idle time.
_SECONDS_TO_SETTLE = 0.7


def common_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="hold every server to AVX2")
    parser.add_argument("--no-vllm", action="store_true")
    return parser


def ours(args, model=SMALL, tenants=("a", "b"), **settings):
    """With replay and the sentinel at their defaults."""
    if args.avx2:
        os.environ["PARTYWALL_ISA"] = "avx2"
    return gateway({model: settings}, "--threads", args.threads, tenants=tenants, sentinel=0.01)


@contextmanager
def peers(args, model, weights, llamacpp_flags):
    """By name, a list of one or more settings, of which the best counts."""
    limited = args.avx2 and choose_kernels(None).name != "avx2"
    options = {"model": model, "weights": {"q8": "q8_0"}.get(weights, weights)}
    options["build"] = "llamacpp-avx2" if limited else "llamacpp-native"
    flags = [*llamacpp_flags, "--threads", args.threads, "--flash-attn"]
    with ExitStack() as stack:
        starts = (llamacpp(*flags, switch, **options) for switch in ("on", "off"))
        found = {LLAMACPP: list(map(stack.enter_context, starts))}
        if weights == "bf16" and not (args.no_vllm or limited):
            found[VLLM] = [
                stack.enter_context(vllm("--max-model-len", CONTEXT // 2 + 128, model=model))
            ]
        yield found


def turn_about(contenders, load, rounds):
    """By name, the median speed of its best setting."""
    servers = [(name, server) for name, settings in contenders.items() for server in settings]
    speeds = [[] for _ in servers]
    for number in range(rounds + 1):
        for (_, server), taken in zip(servers, speeds, strict=True):
            # Some peers poll while idle. Partywall is never stopped, so its clocks run true.
            others = [s for name, s in servers if s is not server and name != OURS]
            with _stopped(others):
                time.sleep(_SECONDS_TO_SETTLE)
                taken.append(load(server) if number else loads.decode(server, 64, 4))
    best = {}
    for (name, _), taken in zip(servers, speeds, strict=True):
        best[name] = max(best.get(name, 0), statistics.median(taken[1:]))
    return best


@contextmanager
def _stopped(servers):
    for server in servers:
        os.killpg(server.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for server in servers:
            os.killpg(server.process.pid, signal.SIGCONT)
