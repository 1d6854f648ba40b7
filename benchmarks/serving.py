"""Partywall beside llama.cpp, ik_llama.cpp, OpenVINO GenAI and vLLM, turn about, over HTTP."""

import itertools
import math
import re
import statistics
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
    PEERS,
    common_options,
    our_builds,
    peers,
)
from benchmarks.machine import Limits, cpu_name, measure_limits
from benchmarks.plot import draw
from benchmarks.turns import in_time_slices, turn_about
from harness.models import LARGE, SMALL, folder_of
from partywall.engine.families import read_model_spec
from partywall.engine.layers import Attention, MixtureOfExperts
from partywall.engine.packing import for_mode, weight_bytes
from partywall.engine.parameters import tensors_in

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


class Row(NamedTuple):
    figure: Figure
    weights: str
    speeds: dict
    # Partywall's to each rival, from the turns that those two took together.
    ratios: dict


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
    spec = for_mode(read_model_spec(folder_of(model)), weights)
    attention = [layer for layer in spec.layers if isinstance(layer, Attention)]
    parameters = sum(math.prod(tensor.shape) for tensor in spec.tensors())
    output = spec.lm_head.inputs * spec.lm_head.outputs
    in_layers = parameters - output * len({spec.embedding, spec.lm_head})
    in_layers -= unused_experts(spec, rows=1)
    # Each position that is attended to takes two products for each query, and its key and value.
    attending = 2 * figure.position * sum(layer.q_proj.outputs for layer in attention)
    cache = 2 * figure.position * sum(layer.f16_per_token for layer in attention)
    rates = {"w8a8": limits.byte_multiply_adds, "q4": limits.nibble_multiply_adds}
    rates["w8a8-reduced"] = rates["q4"]  # by the same instructions
    products = figure.tokens * in_layers + figure.rows * output
    seconds = products / rates.get(weights, limits.multiply_adds)
    seconds += figure.tokens * attending / limits.multiply_adds
    unread = unused_experts(spec, rows=1 / figure.passes) if figure.passes else 0
    read = figure.passes * weight_bytes(spec, weights) * (1 - unread / parameters)
    return 1 / max(seconds, (read + figure.rows * cache) / limits.bandwidth)


def measure(args, model, weights):
    """With all their settings the peers do not fit in memory, so they come one after another."""
    wanted = [load for load in LOADS if any(re.search(args.only, f.name) for f in load.figures)]
    seen = {figure: [] for load in wanted for figure in load.figures}
    together = args.baseline or args.settings == 1 or not args.peers
    groups = [args.peers] if together else [[peer] for peer in args.peers]
    with our_builds(args, model, weights=weights) as own:
        for group, slots in itertools.product(groups, dict.fromkeys(one.slots for one in wanted)):
            with peers(args, model, weights, slots, group) as others:
                if not (others or together):
                    continue
                for load in (load for load in wanted if load.slots == slots):
                    race = in_time_slices if args.sliced else turn_about
                    results = race(own | others, load.run, args.rounds)
                    for figure, speeds in zip(load.figures, results, strict=True):
                        print(f"{figure.name}, {weights}: {speeds}", file=sys.stderr)
                        seen[figure].append(speeds)
    for figure, meetings in seen.items():
        rivals = [(name, one) for one in meetings for name in one if name != OURS]
        if meetings:
            speeds = {OURS: statistics.median(one[OURS] for one in meetings)}
            speeds |= {name: one[name] for name, one in rivals}
            yield Row(
                figure, weights, speeds, {name: one[OURS] / one[name] for name, one in rivals}
            )


def report(args, model):
    """Other work on the machine can only lower its limits, so they are the best that are seen."""
    seen = [measure_limits(args.threads, args.avx2)]
    rows = []
    for weights in args.weights:
        rows += measure(args, model, weights)
        seen.append(measure_limits(args.threads, args.avx2))
    limits = Limits(*map(max, zip(*seen, strict=True)))
    peaks = "{:.0f}, {:.0f} and {:.0f} billion multiply-adds in 16, 8 and 4 bits, and {:.0f} GB"
    peaks = peaks.format(*(one / 1e9 for one in limits))
    print(f"\n{cpu_name()}, {args.threads} threads: at most {peaks}, a second")
    print(f"{model}, in tokens a second, and as a share of that limit")
    rivals = [name for name in (BASELINE, *PEERS) if any(name in row.ratios for row in rows)]
    heads = ["Load", "Weights", OURS, *rivals, *(f"Ratio to {name}" for name in rivals[:1])]
    print(f"| {' | '.join(heads)} | Ratio to the fastest |\n" + "|---" * (len(heads) + 1) + "|")
    leads = []
    for figure, weights, speeds, ratios in rows:
        share = speeds[OURS] / fastest_possible(figure, model, weights, limits)
        cells = [figure.name, weights, f"{speeds[OURS]:,.1f} ({share:.0%})"]
        cells += [f"{speeds[name]:,.1f}" if name in speeds else "" for name in rivals]
        if ratios:
            leads.append(min(ratios.values()))
            cells += [f"{ratios[rivals[0]]:.3f}" if rivals[0] in ratios else "", f"{leads[-1]:.3f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    if leads:
        print(f"Geometric mean of the last column: {statistics.geometric_mean(leads):.3f}")
    return {
        f"{row.figure.name}\n{row.weights}": {OURS: 1}
        | {name: 1 / ratio for name, ratio in row.ratios.items()}
        for row in rows
    }


def main():
    parser = common_options(__doc__, PEERS)
    parser.add_argument("--models", nargs="+", default=[SMALL, LARGE])
    parser.add_argument("--weights", nargs="+", default=["bf16", "w8a8", "q4"])
    parser.add_argument("--only", default="", help="run the loads whose names match this pattern")
    parser.add_argument("--plot", type=Path, help="draw the first model's figures here")
    parser.add_argument("--sliced", action="store_true", help="run with one peer in time slices")
    args = parser.parse_args()
    if args.sliced and (len(args.peers), args.settings) != (1, 1):
        parser.error("--sliced needs one of --peers, and --settings 1")
    if args.plot and (args.baseline or LLAMACPP not in args.peers):
        parser.error(f"--plot needs {LLAMACPP} among the peers")

    for model in args.models:
        rows = report(args, model)
        if args.plot and model == args.models[0]:
            draw(rows, LLAMACPP, f"{Path(model).name}, {args.threads} threads", args.plot)


if __name__ == "__main__":
    main()
