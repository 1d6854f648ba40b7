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


def events_of(server, route, body, key):
    """Each with its time. The standard library's client takes the least of the server's CPU."""
    body = {"model": server.model, "temperature": 0, "ignore_eos": True, "stream": True} | body
    body["stream_options"] = {"include_usage": True}
    headers = {"content-type": "application/json"}
    headers["authorization"] = f"Bearer {server.keys[key % len(server.keys)]}"
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        began = time.perf_counter()
        connection.request("POST", route, json.dumps(body), headers)
        lines = connection.getresponse()
        events = [(time.perf_counter() - began, one[6:]) for one in lines if one[:7] == b"data: {"]
    if not events:
        raise RuntimeError(f"the server answered with status {lines.status} and no events")
    if not (usage := json.loads(events[-1][1]).get("usage")):
        raise RuntimeError(f"the server's last event was {events[-1][1]}")
    if body["ignore_eos"] and usage["completion_tokens"] != body["max_tokens"]:
        raise RuntimeError(f"the server did other work than was asked: {usage}")
    return events, usage


def complete(server, prompt, max_tokens, key=0):
    body = {"prompt": prompt, "max_tokens": max_tokens}
    events, usage = events_of(server, "/v1/completions", body, key)
    if usage["prompt_tokens"] != len(prompt):
        raise RuntimeError(f"the server read another prompt than was sent: {usage}")
    return Timing(events[0][0], events[-1][0])


def prefill(server, length):
    return length / complete(server, random_prompt(length), 1).last_token


def prefill_and_decode(server, length, output):
    timing = complete(server, random_prompt(length), output + 1)
    return length / timing.first_token, output / (timing.last_token - timing.first_token)


def decode(server, length, output):
    return prefill_and_decode(server, length, output)[1]


def streams(server, count, length, output):
    prompts = [random_prompt(length) for _ in range(count)]
    with ThreadPoolExecutor(count) as clients:
        began = time.perf_counter()
        list(clients.map(lambda i: complete(server, prompts[i], output, i % 2), range(count)))
    return count * output / (time.perf_counter() - began)
