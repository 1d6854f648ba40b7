"""Partywall beside a natively built llama-server and vLLM, turn about, over HTTP."""

import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks import loads
from benchmarks.contenders import (
    BASELINE,
    CONTEXT,
    LLAMACPP,
    OURS,
    VLLM,
    common_options,
    our_builds,
    peers,
    turn_about,
)
from benchmarks.machine import Limits, cpu_name, measure_limits
from benchmarks.plot import draw
from harness.models import LARGE, SMALL, folder_of
from partywall.engine.families import read_model_spec
from partywall.engine.layers import Attention, MixtureOfExperts
from partywall.engine.parameters import tensors_in
from partywall.engine.weight_loader import weight_bytes

ONE_SLOT = ("--cache-ram", 0, "--parallel", 1, "--ctx-size", CONTEXT)
MANY_SLOTS = ("--cache-ram", 0, "--parallel", 32, "--ctx-size", 32 * 256, "--no-kv-unified")


class Figure(NamedTuple):
    name: str
    # For each token that is counted:
    tokens: float  # through the layers
    rows: float  # of logits
    passes: float  # over the weights
    position: float  # on average


class Load(NamedTuple):
    run: Callable
    slots: tuple
    figures: list[Figure]


LOADS = [
    Load(lambda s: loads.prefill(s, 512), ONE_SLOT, [Figure("Prefill, 512 tokens", 1, 0, 0, 256)]),
    Load(lambda s: loads.decode(s, 16, 64), ONE_SLOT, [Figure("Decode, one stream", 1, 1, 1, 48)]),
    Load(
        lambda s: loads.streams(s, 32, 128, 64),
        MANY_SLOTS,
        [Figure("32 streams", 3, 1, 1 / 32, 96)],
    ),
    Load(
        lambda s: loads.prefill_and_decode(s, 4096, 64),
        ONE_SLOT,
        [
            Figure("Prefill, 4,096 tokens", 1, 0, 0, 2048),
            Figure("Decode after 4,096", 1, 1, 1, 4128),
        ],
    ),
]


def unused_experts(spec, rows):
    """The weights that a step of so many rows leaves out, if all experts are equally likely."""
    return sum(
        math.prod(tensor.shape) * (1 - layer.router.top_k / len(layer.experts)) ** rows
        for layer in spec.layers
        if isinstance(layer, MixtureOfExperts)
        for tensor in tensors_in(layer.experts)
    )


def fastest_possible(figure, model, weights, limits):
    """Tokens a second, if arithmetic or memory, whichever takes longer, were all that took time."""
    spec = read_model_spec(folder_of(model))
    attention = [layer for layer in spec.layers if isinstance(layer, Attention)]
    output = spec.lm_head.inputs * spec.lm_head.outputs
    in_layers = weight_bytes(spec, "q8") - output * len({spec.embedding, spec.lm_head})
    in_layers -= unused_experts(spec, rows=1)
    # Each position that is attended to takes two products for each query, and f16 keys and values.
    attending = 2 * figure.position * sum(layer.q_proj.outputs for layer in attention)
    cache = 2 * figure.position * sum(layer.f16_per_token for layer in attention)
    products = figure.tokens * (in_layers + attending) + figure.rows * output
    unread = unused_experts(spec, rows=1 / figure.passes) if figure.passes else 0
    in_a_pass = weight_bytes(spec, weights) * (1 - unread / weight_bytes(spec, "q8"))
    read = figure.passes * in_a_pass + figure.rows * cache
    return 1 / max(products / limits.multiply_adds, read / limits.bandwidth)


def measure(args, model, weights):
    wanted = [load for load in LOADS if any(re.search(args.only, f.name) for f in load.figures)]
    for slots in dict.fromkeys(load.slots for load in wanted):
        with (
            our_builds(args, model, weights=weights) as own,
            peers(args, model, weights, slots) as others,
        ):
            for load in (load for load in wanted if load.slots == slots):
                results = turn_about(own | others, load.run, args.rounds)
                yield from zip(load.figures, results, strict=True)


def report(args, model):
    """Other work on the machine can only lower its limits, so they are the best that are seen."""
    seen = [measure_limits(args.threads, args.avx2)]
    rows = []
    for weights in args.weights:
        for figure, speeds in measure(args, model, weights):
            print(f"{figure.name}, {weights}: {speeds}", file=sys.stderr)
            rows.append((figure, weights, speeds))
        seen.append(measure_limits(args.threads, args.avx2))
    limits = Limits(*map(max, zip(*seen, strict=True)))
    peaks = "{:.0f} billion multiply-adds and {:.0f} GB".format(*(one / 1e9 for one in limits))
    print(f"\n{cpu_name()}, {args.threads} threads: at most {peaks} a second")
    print(f"{model}, in tokens a second, and as a share of that limit")
    names = [name for name in (OURS, BASELINE, LLAMACPP, VLLM) if any(name in r[2] for r in rows)]
    print(f"| Load | Weights | {' | '.join(names)} | Ratio to each |")
    print("|---" * (len(names) + 3) + "|")
    for figure, weights, speeds in rows:
        limit = fastest_possible(figure, model, weights, limits)
        cells = [
            f"{speeds[name]:,.1f} ({speeds[name] / limit:.0%})" if name in speeds else ""
            for name in names
        ]
        ratios = ", ".join(f"{speeds[OURS] / speeds[name]:.3f}" for name in speeds if name != OURS)
        print(f"| {figure.name} | {weights} | {' | '.join(cells)} | {ratios} |", flush=True)
    return {f"{figure.name}\n{weights}": speeds for figure, weights, speeds in rows}


def main():
    parser = common_options(__doc__)
    parser.add_argument("--models", nargs="+", default=[SMALL, LARGE])
    parser.add_argument("--weights", nargs="+", default=["bf16", "q8"])
    parser.add_argument("--only", default="", help="run the loads whose names match this pattern")
    parser.add_argument("--plot", type=Path, help="draw the first model's figures here")
    args = parser.parse_args()
    if args.plot and (args.baseline or LLAMACPP not in args.peers):
        parser.error(f"--plot needs {LLAMACPP} among the peers")

    for model in args.models:
        rows = report(args, model)
        if args.plot and model == args.models[0]:
            draw(rows, LLAMACPP, f"{Path(model).name}, {args.threads} threads", args.plot)


if __name__ == "__main__":
    main()
