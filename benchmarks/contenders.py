"""The servers that are compared, each on its best settings, with the same weights and threads."""

import argparse
import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from benchmarks import loads
from harness.models import SMALL, folder_of
from harness.partywall import COMMAND, gateway
from harness.peers import ik_llamacpp, llamacpp, openvino, partywall_at, quickest_dtype, vllm
from harness.processes import Running
from partywall.engine.families import read_model_spec
from partywall.engine.host import available_memory, choose_kernels, usable_cores
from partywall.engine.packing import weight_bytes

OURS = "Partywall"
BASELINE = "The baseline"
LLAMACPP = "llama.cpp"
IK = "ik_llama.cpp"
OPENVINO = "OpenVINO"
VLLM = "vLLM"
PEERS = [LLAMACPP, IK, OPENVINO, VLLM]
# What is as wide as each of our modes.
_IN_8_BITS = ("q8", "w8a8", "w8a8-reduced")
AS_GGUF = {"bf16": "bf16", "q4": "q4_0"} | dict.fromkeys(_IN_8_BITS, "q8_0")
_AS_OPENVINO = {"bf16": "fp16", "q4": "int4"} | dict.fromkeys(_IN_8_BITS, "int8")
CONTEXT = 8192
_BYTE_CACHE = ("--cache-type-k", "q8_0", "--cache-type-v", "q8_0")
_IK_SETTINGS = [_BYTE_CACHE, ("--run-time-repack",), ()]
_IN_F32 = {"INFERENCE_PRECISION_HINT": "f32"}  # in which it quantises activations to 8 bits
_OPENVINO_SETTINGS = [_IN_F32 | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 64}, _IN_F32, {}]
# Or a peer would share its cores with the replays that Partywall leaves for idle time.
_SECONDS_TO_SETTLE = 0.7
_SECONDS_IN_A_SLICE = 0.02
_WORTH_ANOTHER_ROUND = 0.95  # of the speed of a server's best setting


def common_options(description, peers=(LLAMACPP, VLLM)):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="hold the servers to AVX2")
    parser.add_argument("--settings", type=int, help="try only so many for each peer")
    rivals = parser.add_mutually_exclusive_group()
    rivals.add_argument("--peers", nargs="*", choices=peers, default=peers)
    rivals.add_argument("--baseline", metavar="COMMIT", help="run against Partywall as it was then")
    return parser


def our_build(args, model=SMALL, tenants=("a", "b"), command=COMMAND, **settings):
    """With replay and the sentinel at their defaults, unless it is to run against a baseline."""
    if args.avx2:
        os.environ["PARTYWALL_ISA"] = "avx2"
    options = {"tenants": tenants, "command": command, "sentinel": 0.01}
    if args.baseline:
        # They work in bursts, and a burst that falls in one build's load outweighs any change.
        options["sentinel"] = 0
        settings["replay"] = 0
    return gateway({model: settings}, "--threads", args.threads, **options)


@contextmanager
def our_builds(args, model=SMALL, tenants=("a", "b"), **settings):
    """By name: this one, and the baseline if there is one.

    Neither speculates. Replies to random prompts repeat themselves, which would flatter that.
    """
    commands = {OURS: COMMAND} | ({BASELINE: partywall_at(args.baseline)} if args.baseline else {})
    with ExitStack() as stack:
        builds = {}
        for name, command in commands.items():
            plain = {"speculation": False} if name == OURS or _speculates(args.baseline) else {}
            start = our_build(args, model, tenants, command, **settings, **plain)
            builds[name] = [stack.enter_context(start)]
        yield builds


def _speculates(commit):
    listing = ["git", "ls-tree", "--full-tree", commit, "src/partywall/engine/speculation"]
    return bool(subprocess.check_output(listing))


def _starts_of(peer, args, model, weights, slots):
    """Its settings that are worth trying, with the one that most often wins first."""
    limited = args.avx2 and choose_kernels(None).name != "avx2"
    gguf = {"model": model, "weights": AS_GGUF[weights]}
    flags = [*slots, "--threads", args.threads, "--flash-attn"]
    if peer == LLAMACPP:
        build = "llamacpp-avx2" if limited else "llamacpp-native"
        return [llamacpp(*flags, switch, build=build, **gguf) for switch in ("on", "off")]
    if limited:
        return []
    if peer == IK:
        # Each of its slots has a context of its own anyway.
        flags = [flag for flag in flags if flag != "--no-kv-unified"]
        return [ik_llamacpp(*flags, "on", *more, **gguf) for more in _IK_SETTINGS]
    if peer == OPENVINO:
        threads = {"INFERENCE_NUM_THREADS": args.threads}
        width = _AS_OPENVINO[weights]
        return [openvino(model, width, **threads, **more) for more in _OPENVINO_SETTINGS]
    flags = "--max-model-len", CONTEXT // 2 + 128, "--enable-prompt-tokens-details"
    # Without instructions for bf16, it is faster in float32.
    start = vllm(*flags, model=model, dtype=quickest_dtype(), eager=False, cache_gb=4)
    return [start] if weights == "bf16" else []


@contextmanager
def peers(args, model, weights, slots, wanted=None):
    """By name, a list of one or more settings, of which the best counts."""
    with ExitStack() as stack:
        found = {}
        for peer in [] if args.baseline else wanted or args.peers:
            if starts := _starts_of(peer, args, model, weights, slots)[: args.settings]:
                found[peer] = list(map(stack.enter_context, starts))
        # llama.cpp maps its weights, so it alone would be slowed by reading them again.
        if available_memory() < 1.5 * weight_bytes(read_model_spec(folder_of(model)), weights):
            raise SystemExit("These servers do not fit in memory together. Lower --settings.")
        yield found


def _short_reply(server):
    loads.decode(server, 64, 4)


def turn_about(contenders, load, rounds, warm_up=_short_reply):
    """`load` gives one or more speeds. For each, by name, the median of the best setting."""
    if BASELINE in contenders:
        return in_time_slices(contenders, load, rounds, warm_up)
    entries = [_Entry(name, server, []) for name, each in contenders.items() for server in each]
    # Some peers poll while idle. Partywall is never stopped, so its clocks run true.
    idlers = [entry.server for entry in entries if entry.name != OURS]

    def alone(server, work):
        with _stopped([other for other in idlers if other is not server]):
            time.sleep(_SECONDS_TO_SETTLE)
            return work(server)

    for entry in entries:
        alone(entry.server, warm_up)
    for _ in range(rounds):
        entries.reverse()  # so that drift favours nobody
        for entry in entries:
            entry.rounds.append(alone(entry.server, load))
        best = {name: _best_of(entries, name) for name in contenders}
        entries = [e for e in entries if any(e.medians >= _WORTH_ANOTHER_ROUND * best[e.name])]
    return [
        dict(zip(best, speeds, strict=True)) for speeds in np.transpose([*best.values()]).tolist()
    ]


def in_time_slices(builds, load, rounds, warm_up=_short_reply):
    """Both builds run the load at once. Each is paused half of the time, so speeds are halved.

    Whole turns differ by a tenth on a shared machine, which would hide what a change has cost.
    """
    servers = [server for (server,) in builds.values()]
    for server in servers:
        warm_up(server)
    speeds = []
    with ThreadPoolExecutor(len(servers)) as clients:
        for _ in range(rounds):
            time.sleep(_SECONDS_TO_SETTLE)
            runs = [clients.submit(load, server) for server in servers]
            while not all(run.done() for run in runs):
                for server in random.sample(servers, len(servers)):
                    with _stopped([server]):
                        time.sleep(_SECONDS_IN_A_SLICE)
            speeds.append([np.atleast_1d(run.result()) for run in runs])
    return [dict(zip(builds, pair, strict=True)) for pair in np.mean(speeds, axis=0).T.tolist()]


class _Entry(NamedTuple):
    name: str
    server: Running
    rounds: list

    @property
    def medians(self):
        return np.atleast_1d(np.median(self.rounds, axis=0))


def _best_of(entries, name):
    return np.max([entry.medians for entry in entries if entry.name == name], axis=0)


@contextmanager
def _stopped(servers):
    for server in servers:
        os.killpg(server.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for server in servers:
            os.killpg(server.process.pid, signal.SIGCONT)
