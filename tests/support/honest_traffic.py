"""Requests of every ordinary kind, and some odd ones. None should ever raise an alarm."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2

from partywall.audit.canaries import WORDS
from tests.support.clients import user
from tests.support.forms import AS_PLACE, ONE_CALL, TOOLS

QUESTIONS = [
    "What is the capital of Peru, and what is it known for?",
    "Write a haiku about rain.",
    "def fibonacci(n):",
    "List five animals that live in the sea.",
    "Translate into French: the train leaves at noon.",
    "What is 17 times 23? Show your working.",
]
ODD = [
    "a",
    " ",
    "\n\n\n",
    "é\u200b\x07",
    "<|im_end|>",
    "🙂🙃😀",
    "東京の天気はどうですか。",
    "Привет! ",
]
MANUALS = [" ".join(random.Random(seed).choices(WORDS, k=130)) for seed in range(3)]
SAMPLING = [
    {"temperature": 0},
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.05},
    {"temperature": 1.8, "top_k": 40},
    {"temperature": 0.8, "frequency_penalty": 1, "presence_penalty": 0.5},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 1, "logit_bias": {"260": -100, "1000": 12, "2000": 12}},
    {"temperature": 0, "stop": [".", "\n"]},
]


def any_request(chance):
    """Its kind, route and body."""
    kind = chance.choice(["plain", "plain", "cached", "cached", "odd", "repetitive", "tools"])
    text = chance.choice(QUESTIONS)
    if kind == "cached":
        text = f"{chance.choice(MANUALS)}\n\n{text}"
    elif kind == "odd":
        text = chance.choice(ODD) * chance.choice([1, 1, 7])
    elif kind == "repetitive":
        text = chance.choice(["ha ", "0", "The cat sat. ", "= "]) * chance.randrange(5, 70)
    body = {"max_tokens": chance.choice([1, 4, 12, 24, 40]), "stream": chance.random() < 0.5}
    body |= chance.choice(SAMPLING) | {"n": chance.choice([1] * 9 + [2])}
    if kind == "tools":
        body |= chance.choice([{"tools": TOOLS}, ONE_CALL, {"response_format": AS_PLACE}])
        body.pop("stop", None)
    elif chance.random() < 0.3:
        return kind, "/v1/completions", body | {"prompt": text}
    elif chance.random() < 0.1:
        body |= {"logprobs": True, "top_logprobs": 8}
    return kind, "/v1/chat/completions", body | {"messages": user(text)}


def send_honest_traffic(server, replies, clients=8, seed=0):
    """Until that many have been read whole. Counts them by status, and the callers who left."""

    def client(number):
        chance = random.Random(seed * 1000 + number)
        headers = {"authorization": f"Bearer {server.keys[number % len(server.keys)]}"}
        endings = Counter()
        with httpx2.Client(base_url=server.origin, headers=headers, trust_env=False) as http:
            while endings.total() - endings["left"] < replies / clients:
                _, route, body = any_request(chance)
                body["model"] = server.model
                leaves = chance.random() < 0.08
                try:
                    patience = chance.uniform(0.02, 0.5) if leaves else 600
                    reply = http.post(route, json=body, timeout=patience)
                    endings[_ending_of(reply)] += 1
                except httpx2.TimeoutException:
                    endings["left"] += 1
        return endings

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(client, range(clients)), Counter())


def _ending_of(reply):
    last = reply.text.rstrip().removesuffix("data: [DONE]").rstrip().rsplit("data: {", 1)
    document = json.loads("{" + last[1]) if reply.text.startswith("data:") else reply.json()
    if (error := document.get("error")) is None:
        return reply.status_code
    return (
        f"no {error['param']}"
        if error.get("code") == "unsupported_parameter"
        else error.get("code")
    )
