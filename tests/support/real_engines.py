"""Callers of a real engine, directly or through a gateway."""

import secrets
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness.launching import COMMAND
from harness.partywall import gateway, upstream
from partywall.lab.scenarios import VICTIM
from tests.support.clients import call, command, eventually
from tests.support.proxy import proxy
from tests.support.published import listed

TEXT = "/v1/completions"


def caller_of(server):
    """What the lab's scenarios need."""

    def complete(tenant, text, fields):
        body = {"prompt": text, "ignore_eos": True, **fields}
        reply = call(server, TEXT, body, key=int(tenant != VICTIM))
        return reply.status_code, reply.json()

    return complete


def through_a_split(prefill, decode, body, **only_to_decode):
    """Pairs two workers as their engine's router does. Gives the decode worker's reply."""
    if prefill.runtime == "vllm":
        asked = {"max_tokens": 1, "stream": False, "kv_transfer_params": {"do_remote_decode": True}}
        where = call(prefill, TEXT, body | asked).json()["kv_transfer_params"]
        return call(decode, TEXT, body | only_to_decode | {"kv_transfer_params": where})
    room = {"bootstrap_port": prefill.bootstrap_port, "bootstrap_room": secrets.randbits(62)}
    body = body | room | {"bootstrap_host": "127.0.0.1"}
    with ThreadPoolExecutor(1) as other:
        other.submit(call, prefill, TEXT, body)
        return call(decode, TEXT, body | only_to_decode)


def caller_of_a_split(prefill, decode):
    def complete(tenant, text, fields):
        reply = through_a_split(prefill, decode, {"prompt": text, "ignore_eos": True, **fields})
        return reply.status_code, reply.json()

    return complete


def follow_ups(server):
    """How many times the sentinel has tried to repeat a mismatch."""
    return command("ledger", "export", *server.flags).stdout.count("same-shape")


def never_matching(engine, prompt):
    """A proxy that gives what none could get on demand: replies that differ when re-scored."""
    traced = call(engine, TEXT, {"prompt": prompt, "max_tokens": 1, "return_token_ids": True})
    ids = traced.json()["choices"][0]["prompt_token_ids"]

    def rewrite(document):
        for choice in document.get("choices", []):
            if choice.get("prompt_token_ids") == ids:
                choice["prompt_token_ids"] = ids[::-1]

    return proxy(engine, rewrite=rewrite)


@contextmanager
def serving(runtime, *engines, command=COMMAND, **settings):
    """A gateway with four tenants, once it has admitted every engine."""
    models = {"m": upstream(runtime, *engines, **settings)}
    with gateway(models, tenants="abcd", command=command) as server:
        causes = set()

        def states():
            if any(engine.process.poll() is not None for engine in engines):
                raise RuntimeError("an engine has died")
            replicas = listed(server)["replicas"]
            causes.update(one["cause"] for one in replicas if one.get("cause"))
            return {replica["state"] for replica in replicas}

        try:
            # Each look runs a command, which may share the engine's one core.
            eventually(lambda: states() == {"serving"}, patience=600, pause=4)
        except AssertionError:
            raise AssertionError(f"it was never admitted: {causes}") from None
        yield server


def schedulers_of(engine):
    return call(engine, "/v1/guard").json()["schedulers"]


def violations_in(engine):
    return dict(sum((Counter(one["violations"]) for one in schedulers_of(engine)), Counter()))
