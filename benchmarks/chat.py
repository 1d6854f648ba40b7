"""Sixteen tenants chat under one system prompt of 1,000 tokens.

Partywall shares only that prompt. The peers share their whole caches among everyone.
"""

import json
import random
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.contenders import OURS, common_options, ours, peers, turn_about
from harness.models import SMALL
from partywall.audit.canaries import WORDS

TENANTS, TURNS, WORDS_IN, TOKENS_OUT = 16, 3, 40, 32
SYSTEM = " ".join(random.Random(0).choices(WORDS, k=1000))  # each word is one token
SLOTS = ("--parallel", TENANTS, "--ctx-size", TENANTS * 1536, "--no-kv-unified")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def converse(server, tenant, turns=TURNS):
    messages = [{"role": "system", "content": SYSTEM}]
    key = server.keys[tenant % len(server.keys)]
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    for _ in range(turns):
        messages.append({"role": "user", "content": " ".join(random.choices(WORDS, k=WORDS_IN))})
        body = {"model": server.model, "messages": messages, "max_tokens": TOKENS_OUT}
        data = json.dumps(body | {"temperature": 0, "ignore_eos": True}).encode()
        request = urllib.request.Request(f"{server.base_url}/chat/completions", data, headers)
        with _DIRECT.open(request) as reply:
            said = json.load(reply)["choices"][0]["message"]["content"]
        messages.append({"role": "assistant", "content": said})


def throughput(server):
    """After a turn that is not timed, so that every cache and slot holds the system prompt."""
    with ThreadPoolExecutor(TENANTS) as clients:
        if not hasattr(server, "is_warm"):
            converse(server, 0, turns=1)
            server.is_warm = list(clients.map(lambda t: converse(server, t, 1), range(TENANTS)))
        began = time.perf_counter()
        list(clients.map(lambda tenant: converse(server, tenant), range(TENANTS)))
    return TENANTS * TURNS * TOKENS_OUT / (time.perf_counter() - began)


def main():
    args = common_options(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (shared := Path(folder, "system.txt")).write_text(SYSTEM)
        tenants = [f"t{number}" for number in range(TENANTS)]
        with (
            ours(args, tenants=tenants, shared_prompts=[shared]) as own,
            peers(args, SMALL, "bf16", SLOTS) as others,
        ):
            speeds = turn_about({OURS: [own], **others}, throughput, args.rounds)
    print("| | Tokens out a second | Partywall's ratio |\n|---|---|---|")
    for name, speed in speeds.items():
        print(f"| {name} | {speed:.0f} | {speeds[OURS] / speed:.2f} |")


if __name__ == "__main__":
    main()
