"""Speculation on replies that quote, edit or owe nothing to their prompt, beside llama.cpp's."""

import difflib
import itertools
import json
import re
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import geometric_mean

import numpy as np

from benchmarks import loads
from benchmarks.contenders import (
    AS_GGUF,
    LLAMACPP,
    OURS,
    common_options,
    our_build,
)
from benchmarks.serving import ONE_SLOT
from benchmarks.speculation_tasks import EDITS, TASKS
from benchmarks.turns import in_time_slices, turn_about
from harness.models import LARGE, SMALL
from harness.peers import llamacpp

PLAIN = "Without speculation"
DRAFTED = "With a draft model"
REPLY_TOKENS = 128
_SIZE = "--spec-ngram-simple-size"
# The lengths of its matches and drafts: its defaults, and others that suit short replies.
NGRAMS = [
    ("--spec-type", "ngram-simple", f"{_SIZE}-n", match, f"{_SIZE}-m", draft)
    for match, draft in [(12, 48), (3, 8), (4, 16)]
]


def reply_to(server, task, temperature, *, may_end=False):
    question, opening = task
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{opening}"
    body = {"prompt": prompt, "max_tokens": REPLY_TOKENS + 1, "temperature": temperature, "seed": 1}
    return loads.events_of(server, "/v1/completions", body | {"ignore_eos": not may_end}, 0)


def tokens_a_second(server, task, temperature, **options):
    """From the first token to the last, so the prompt is not counted, cached or not."""
    events, usage = reply_to(server, task, temperature, **options)
    return (usage["completion_tokens"] - 1) / (events[-1][0] - events[0][0])


def share_copied(server, task, temperature):
    """Of the reply's words and marks, those that follow the question in runs of two or more."""
    chunks = [json.loads(data) for _, data in reply_to(server, task, temperature)[0]]
    reply = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
    asked, replied = (re.findall(r"\w+|\S", text) for text in (task[0], reply))
    runs = difflib.SequenceMatcher(None, asked, replied, autojunk=False).get_matching_blocks()
    return sum(run.size for run in runs if run.size > 1) / len(replied)


@contextmanager
def started(args, model, *, with_a_draft_model):
    def ours(**settings):
        return our_build(args, model, weights=args.weights, **settings)

    flags = (*ONE_SLOT, "--threads", args.threads)
    peer = {"model": model, "weights": AS_GGUF[args.weights], "build": "llamacpp-native"}
    starts = {OURS: [ours()], PLAIN: [ours(speculation=False)]}
    if with_a_draft_model:
        starts[DRAFTED] = [ours(draft=SMALL)]
    if LLAMACPP in args.peers:
        starts[LLAMACPP] = [llamacpp(*flags, *ngram, **peer) for ngram in NGRAMS[: args.settings]]
    with ExitStack() as stack:
        yield {name: list(map(stack.enter_context, each)) for name, each in starts.items()}


def report(args, model):
    with started(args, model, with_a_draft_model=model == LARGE) as servers:
        print(f"\n{model}, {args.weights}, in tokens a second")
        print(f"| Reply | Temperature | Copied | {' | '.join(servers)} |")
        for (name, task), temperature in itertools.product(TASKS.items(), args.temperatures):
            load = partial(tokens_a_second, task=task, temperature=temperature)
            (speeds,) = turn_about(servers, load, args.rounds)
            cells = " | ".join(f"{speed:.1f}" for speed in speeds.values())
            copied = share_copied(servers[OURS][0], task, temperature)
            print(f"| {name} | {temperature} | {copied:.0%} | {cells} |", flush=True)


def speeds_of_edits(server, tasks, temperature):
    return [tokens_a_second(server, task, temperature, may_end=True) for task in tasks]


def report_edits(args, model):
    with started(args, model, with_a_draft_model=False) as servers:
        others = [name for name in servers if name != OURS]
        print(f"\n{model}, {args.weights}: speed with speculation, over each other's")
        print(f"| Edit | Temperature | Geometric mean, and each reply: {' | '.join(others)} |")
        for (kind, tasks), temperature in itertools.product(EDITS.items(), args.temperatures):
            load = partial(speeds_of_edits, tasks=tasks, temperature=temperature)
            speeds = turn_about(servers, load, args.rounds)
            cells = (_summary([one[OURS] / one[other] for one in speeds]) for other in others)
            print(f"| {kind} | {temperature} | {' | '.join(cells)} |", flush=True)


def _summary(ratios):
    return f"{geometric_mean(ratios):.2f} ({', '.join(f'{ratio:.2f}' for ratio in ratios)})"


def report_costs(args, model):
    """Where it cannot help. Whole turns would differ by more than it costs."""
    story = TASKS["Open-ended text"]
    wanted = {
        "Open-ended text": lambda server: tokens_a_second(server, story, 0),
        "The same, sampled": lambda server: tokens_a_second(server, story, 0.8),
        "32 streams": lambda server: loads.streams(server, 32, 32, 32),
    }
    with (
        our_build(args, model, weights=args.weights) as speculating,
        our_build(args, model, weights=args.weights, speculation=False) as plain,
    ):
        print(f"\n{model}, {args.weights}: speed with speculation, over speed without")
        builds = {OURS: [speculating], PLAIN: [plain]}
        for name, load in wanted.items():
            # One of the sentinel's probes slows a round of either server, so a mean would not do.
            rounds = [in_time_slices(builds, load, 1)[0] for _ in range(args.rounds)]
            low, median, high = np.percentile([r[OURS] / r[PLAIN] for r in rounds], [25, 50, 75])
            print(f"| {name} | {median:.2f} ({low:.2f} to {high:.2f}) |", flush=True)


def main():
    parser = common_options(__doc__)
    parser.add_argument("--models", nargs="+", default=[SMALL, LARGE])
    parser.add_argument("--weights", default="w8a8")
    parser.add_argument("--temperatures", nargs="+", type=float, default=[0])
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--edits", action="store_true", help="time six replies of each kind")
    instead.add_argument("--costs", action="store_true", help="time its cost, and not its gain")
    args = parser.parse_args()
    for model in args.models:
        (report_costs if args.costs else report_edits if args.edits else report)(args, model)


if __name__ == "__main__":
    main()
