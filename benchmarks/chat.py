"""Tenants who chat under one system prompt. Only Partywall keeps the rest of their caches apart."""

import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import loads
from benchmarks.contenders import OURS, common_options, our_builds, peers
from benchmarks.turns import turn_about
from harness.models import SMALL
from partywall.audit.canaries import WORDS

TENANTS = 16
TURNS = 3
SYSTEM_WORDS = 1000
QUESTION_WORDS = 32
REPLY_TOKENS = 32
SLOTS = "--parallel", TENANTS, "--ctx-size", TENANTS * 1536, "--no-kv-unified"


def words(count):
    return " ".join(random.choices(WORDS, k=count))


def converse(server, system, tenant, turns):
    """Returns the prompt tokens that were sent, and how many of them were cached."""
    messages = [{"role": "system", "content": system}]
    sent = 0
    cached = 0
    for _ in range(turns):
        messages.append({"role": "user", "content": words(QUESTION_WORDS)})
        body = {"messages": messages, "max_tokens": REPLY_TOKENS}
        events, usage = loads.events_of(server, "/v1/chat/completions", body, tenant)
        choices = (choice for _, event in events for choice in json.loads(event)["choices"])
        reply = "".join(choice["delta"].get("content") or "" for choice in choices)
        messages.append({"role": "assistant", "content": reply})
        sent += usage["prompt_tokens"]
        cached += (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return sent, cached


def chat(server, system, turns=TURNS):
    """Reply tokens a second, and the share of prompt tokens that came from the cache."""
    with ThreadPoolExecutor(TENANTS) as clients:
        began = time.perf_counter()
        counts = clients.map(lambda n: converse(server, system, n, turns), range(TENANTS))
        sent, cached = map(sum, zip(*counts, strict=True))
    return TENANTS * turns * REPLY_TOKENS / (time.perf_counter() - began), cached / sent


def main():
    args = common_options(__doc__).parse_args()
    system = words(SYSTEM_WORDS)
    tenants = [f"tenant-{number}" for number in range(TENANTS)]

    def fill_caches(server):
        converse(server, system, 0, turns=1)
        chat(server, system, turns=1)

    with tempfile.TemporaryDirectory() as folder:
        (shared := Path(folder, "system.txt")).write_text(system)
        with (
            our_builds(args, SMALL, tenants, shared_prompts=[shared]) as own,
            peers(args, SMALL, "bf16", SLOTS) as others,
        ):
            contenders = own | others
            speeds, hits = turn_about(
                contenders, lambda server: chat(server, system), args.rounds, fill_caches
            )
    print("| Server | Reply tokens a second | Prompt tokens cached | Partywall's ratio to it |")
    print("|---" * 4 + "|")
    for name, speed in speeds.items():
        print(f"| {name} | {speed:.1f} | {hits[name]:.0%} | {speeds[OURS] / speed:.2f} |")


if __name__ == "__main__":
    main()
