"""Speculation on replies that quote, edit or owe nothing to their prompt, beside llama.cpp's."""

import difflib
import inspect
import itertools
import json
import re
import textwrap
from contextlib import ExitStack
from pydoc_data.topics import topics

import numpy as np

from benchmarks import loads
from benchmarks.contenders import (
    AS_GGUF,
    LLAMACPP,
    OURS,
    common_options,
    in_time_slices,
    our_build,
    turn_about,
)
from benchmarks.serving import ONE_SLOT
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
_PASSAGE = " ".join(topics["execmodel"].split("\n\n", 3)[3].split()[:130])
_CODE = textwrap.dedent(inspect.getsource(textwrap.TextWrapper._handle_long_word)).split('"""')[2]
_RENAME = f"Rename `space_left` to `room`, and give all of the code:\n```python{_CODE}```"


def _up_to(text, last):
    return text[: text.index(last) + len(last)]


# Each opens its own reply. Where that ends with the first change, the smaller model writes new text
# for a while. It does edit once the reply shows two changes.
TASKS = {
    "Quoting a passage": (f"Repeat this exactly:\n\n{_PASSAGE}", _PASSAGE[:20].rpartition(" ")[0]),
    "Editing a passage": (
        f'Copy this text, but with "block" changed to "unit":\n\n{_PASSAGE}',
        _up_to(_PASSAGE.replace("block", "unit"), "unit"),
    ),
    "Editing code": (_RENAME, "```python" + _up_to(_CODE.replace("space_left", "room"), "room")),
    "Editing a passage, two changes in": (
        f'Copy this text, but with "names" changed to "labels":\n\n{_PASSAGE}',
        _up_to(_PASSAGE.replace("names", "labels").replace("Names", "Labels"), "Labels*"),
    ),
    "Editing code, two changes in": (
        _RENAME,
        "```python" + _up_to(_CODE.replace("space_left", "room"), "cur_len"),
    ),
    "Open-ended text": ("Tell a story about a lighthouse keeper.", "Once"),
}


def reply_to(server, task, temperature):
    question, opening = TASKS[task]
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{opening}"
    body = {"prompt": prompt, "max_tokens": REPLY_TOKENS + 1, "temperature": temperature, "seed": 1}
    return loads.events_of(server, "/v1/completions", body, 0)[0]


def tokens_a_second(server, task, temperature):
    """From the first token to the last, so the prompt is not counted, cached or not."""
    events = reply_to(server, task, temperature)
    return REPLY_TOKENS / (events[-1][0] - events[0][0])


def share_copied(server, task, temperature):
    """Of the reply's words and marks, those that follow the question in runs of two or more."""
    chunks = [json.loads(data) for _, data in reply_to(server, task, temperature)]
    reply = "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])
    asked, replied = (re.findall(r"\w+|\S", text) for text in (TASKS[task][0], reply))
    runs = difflib.SequenceMatcher(None, asked, replied, autojunk=False).get_matching_blocks()
    return sum(run.size for run in runs if run.size > 1) / len(replied)


def report(args, model):
    def ours(**settings):
        return our_build(args, model, weights=args.weights, **settings)

    flags = (*ONE_SLOT, "--threads", args.threads)
    peer = {"model": model, "weights": AS_GGUF[args.weights]}
    starts = {OURS: [ours()], PLAIN: [ours(speculation=False)]}
    if model == LARGE:
        starts[DRAFTED] = [ours(draft=SMALL)]
    if LLAMACPP in args.peers:
        starts[LLAMACPP] = [llamacpp(*flags, *n, build="llamacpp-native", **peer) for n in NGRAMS]
    with ExitStack() as stack:
        servers = {name: list(map(stack.enter_context, each)) for name, each in starts.items()}
        print(f"\n{model}, {args.weights}, in tokens a second")
        print(f"| Reply | Temperature | Copied | {' | '.join(servers)} |")
        for task, temperature in itertools.product(TASKS, args.temperatures):
            (speeds,) = turn_about(
                servers,
                lambda server, task=task, t=temperature: tokens_a_second(server, task, t),
                args.rounds,
            )
            cells = " | ".join(f"{speed:.1f}" for speed in speeds.values())
            copied = share_copied(servers[OURS][0], task, temperature)
            print(f"| {task} | {temperature} | {copied:.0%} | {cells} |", flush=True)


def report_costs(args, model):
    """Where it cannot help. Whole turns would differ by more than it costs."""
    wanted = {
        "Open-ended text": lambda server: tokens_a_second(server, "Open-ended text", 0),
        "The same, sampled": lambda server: tokens_a_second(server, "Open-ended text", 0.8),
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
    parser.add_argument("--costs", action="store_true", help="time what it costs, and not its gain")
    args = parser.parse_args()
    for model in args.models:
        (report_costs if args.costs else report)(args, model)


if __name__ == "__main__":
    main()
