"""Callers of a real engine, directly or through a gateway."""

from contextlib import contextmanager

from harness.partywall import gateway, upstream
from partywall.lab.scenarios import VICTIM
from tests.support.clients import call, eventually, records

TEXT = "/v1/completions"


def caller_of(server):
    """What the lab's scenarios need."""

    def complete(tenant, text, fields):
        body = {"prompt": text, "ignore_eos": True, **fields}
        reply = call(server, TEXT, body, key=int(tenant != VICTIM))
        return reply.status_code, reply.json()

    return complete


def listed(server):
    return records("model", "list", *server.flags)[0]


def incidents(server):
    return records("incident", "list", *server.flags)


@contextmanager
def serving(runtime, *engines, **settings):
    """A gateway with four tenants, once it has admitted every engine."""
    with gateway({"m": upstream(runtime, *engines, **settings)}, tenants="abcd") as server:

        def states():
            replicas = listed(server).get("replicas", [])
            return {replica["state"] for replica in replicas}

        eventually(lambda: states() == {"serving"}, patience=600)
        yield server


def violations_in(engine):
    (scheduler,) = call(engine, "/v1/guard").json()["schedulers"]
    return {kind: count for kind, count in scheduler["violations"].items() if count}
