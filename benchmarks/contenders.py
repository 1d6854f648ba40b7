"""The servers that are compared, each on its best settings, with the same weights and threads."""

import argparse
import os
import subprocess
from contextlib import ExitStack, contextmanager

from harness.launching import COMMAND
from harness.models import SMALL, folder_of
from harness.partywall import gateway
from harness.peers import ik_llamacpp, llamacpp, openvino, partywall_at, quickest_dtype, vllm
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
AS_OPENVINO = {"bf16": "fp16", "q4": "int4"} | dict.fromkeys(_IN_8_BITS, "int8")
CONTEXT = 8192
_BYTE_CACHE = ("--cache-type-k", "q8_0", "--cache-type-v", "q8_0")
IK_SETTINGS = [_BYTE_CACHE, ("--run-time-repack",), ()]
_IN_F32 = {"INFERENCE_PRECISION_HINT": "f32"}  # in which it quantises activations to 8 bits
OPENVINO_SETTINGS = [_IN_F32 | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 64}, _IN_F32, {}]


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
        return [ik_llamacpp(*flags, "on", *more, **gguf) for more in IK_SETTINGS]
    if peer == OPENVINO:
        threads = {"INFERENCE_NUM_THREADS": args.threads}
        width = AS_OPENVINO[weights]
        return [openvino(model, width, **threads, **more) for more in OPENVINO_SETTINGS]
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
