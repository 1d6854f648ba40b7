"""Callers of a running server: the real SDK, plain HTTP, and the command."""

import json
import random
import re
import ssl
import time
from types import SimpleNamespace

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from harness.launching import COMMAND, completed

WORDS = "amber bridge candle desert engine forest garden harbour island jungle kettle ladder"
# A client would otherwise take ten times as long to load certificates as to make its call.
PLAIN_HTTP = {"trust_env": False, "timeout": 300, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}


def sdk(server, key=0):
    return openai.OpenAI(
        base_url=server.base_url,
        api_key=server.keys[key] if isinstance(key, int) else key,
        max_retries=0,
        http_client=httpx2.Client(**PLAIN_HTTP),
    )


def call(server, path, body=None, key=0, method=None, **options):
    """POSTs a body, with the model's name filled in; without one, GETs."""
    secret = server.keys[key] if isinstance(key, int) else key
    headers = {"authorization": f"Bearer {secret}"} if secret else {}
    headers |= {"content-type": "application/json"} | options.pop("headers", {})
    if body is not None:
        options["content"] = json.dumps({"model": server.model, **body})
    method = method or ("POST" if "content" in options else "GET")
    url = server.origin + path
    return httpx2.request(method, url, headers=headers, **PLAIN_HTTP | options)


def admin_origin(server):
    return re.search(r"Console at ([^;]+)", server.output())[1]


def key_file(server, role="admin"):
    return (server.data / f"{role}.key").read_text().strip()


def admin(server, path, **options):
    """Calls the admin port, with its key."""
    port = SimpleNamespace(origin=admin_origin(server))
    return call(port, path, **{"key": key_file(server), **options})


def user(text):
    return [{"role": "user", "content": text}]


def fresh_text(words):
    return " ".join(random.SystemRandom().choices(WORDS.split(), k=words))


def cached_tokens(server, messages, key=0, **fields):
    reply = call(
        server, "/v1/chat/completions", {"messages": messages, "max_tokens": 1, **fields}, key
    )
    assert reply.status_code == 200, reply.text
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def command(*arguments, **options):
    return completed([*COMMAND, *arguments], **options)


def records(*arguments, **options):
    result = command(*arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*arguments, **options):
    """The one line with which a command that cannot run must end."""
    result = command(*arguments, **options)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    (line,) = result.stderr.splitlines()
    return line


def eventually(condition, patience=60, pause=0.05):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


def events_in(text):
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def run_path(server, tenant="a"):
    return f"/client/v4/accounts/{tenant}/ai/run/{server.model}"


def run(server, body, key=0, **options):
    """Workers AI's route, whose body names no model."""
    return call(server, run_path(server), key=key, content=json.dumps(body), **options)


def metric(server, name, **labels):
    families = text_string_to_metric_families(admin(server, "/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
