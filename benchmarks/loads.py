"""Each load sends fresh random prompts to a server over HTTP, and returns tokens a second."""

import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple


class Timing(NamedTuple):
    first_token: float
    last_token: float


def random_prompt(length):
    return [random.randrange(1000, 40_000) for _ in range(length)]


def complete(server, prompt, max_tokens, key=0):
    """The standard library's client is used because it takes the least of the server's CPU."""
    body = {
        "model": server.model,
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"authorization": f"Bearer {server.keys[key]}", "content-type": "application/json"}
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        began = time.perf_counter()
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        lines = connection.getresponse()
        events = [(time.perf_counter() - began, line) for line in lines if line[:7] == b"data: {"]
    if not events:
        raise RuntimeError(f"the server answered with status {lines.status} and no events")
    usage = json.loads(events[-1][1][6:])["usage"]
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), max_tokens):
        raise RuntimeError(f"the server did other work than was asked: {usage}")
    return Timing(events[0][0], events[-1][0])


def prefill(server, length):
    return length / complete(server, random_prompt(length), 1).last_token


def decode(server, length, output):
    timing = complete(server, random_prompt(length), output + 1)
    return output / (timing.last_token - timing.first_token)


def streams(server, count, length, output):
    prompts = [random_prompt(length) for _ in range(count)]
    with ThreadPoolExecutor(count) as clients:
        began = time.perf_counter()
        list(clients.map(lambda i: complete(server, prompts[i], output, i % 2), range(count)))
    return count * output / (time.perf_counter() - began)
