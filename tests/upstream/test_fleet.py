"""Two gateways, PostgreSQL and two real replicas."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx2
import pytest

from harness.partywall import gateway, upstream
from harness.postgres import postgres
from partywall.store.store import open_store
from tests.support.clients import (
    cached_tokens,
    call,
    eventually,
    fresh_text,
    records,
    refusal,
    user,
)


@pytest.fixture
def fleet(tiny_llamacpp):
    with ExitStack() as stack:
        database = stack.enter_context(postgres())
        engines = [stack.enter_context(tiny_llamacpp("--parallel", 4)) for _ in range(2)]
        models = {"tiny": upstream("llamacpp", *engines)}
        one = stack.enter_context(gateway(models, database=database.url))
        other = stack.enter_context(gateway(models, database=database.url, tenants=()))
        other.keys = one.keys
        store = stack.enter_context(open_store(one.data, database.url))

        def admitted():
            replicas = [r for (model,) in store.fleet.reports().values() for r in model["replicas"]]
            return [replica["state"] for replica in replicas] == ["serving"] * 4

        eventually(admitted)
        yield SimpleNamespace(database=database, engines=engines, gateways=[one, other])


@contextmanager
def under_load(gateways):
    """Yields the outcomes so far, as (gateway, salt, when it began, how it ended)."""
    outcomes = []
    finished = threading.Event()

    def caller(number):
        server = gateways[number % 2]
        salt = str(number)
        body = {"prompt": "a", "max_tokens": 300, "ignore_eos": True, "stream": True}
        body |= {"logit_bias": {"500": 100}, "cache_salt": salt}
        while not finished.is_set():
            began = time.monotonic()
            try:
                reply = call(server, "/v1/completions", body)
                last = reply.text.rpartition("data: ")[2].strip()
                ending = (
                    "done"
                    if last == "[DONE]"
                    else (reply.status_code, json.loads(last)["error"]["code"])
                )
            except httpx2.TransportError:
                ending = "cut"
            outcomes.append(SimpleNamespace(server=server, salt=salt, began=began, ending=ending))
            finished.wait(0.2 * (ending != "done"))

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(caller, number) for number in range(8)]
        try:
            eventually(lambda: len(outcomes) >= 8)
            yield outcomes
        finally:
            finished.set()
        for one in callers:
            one.result()


def kill(server, outcomes):
    """Returns when it was dead, once the survivors have answered plenty more."""
    server.process.kill()
    server.process.wait()
    dead = time.monotonic()
    eventually(lambda: sum(o.began > dead and o.ending == "done" for o in outcomes) >= 16)
    return dead


@pytest.mark.long
def test_killing_a_replica_or_a_gateway_fails_only_the_streams_that_it_held(fleet):
    one, other = fleet.gateways
    with under_load(fleet.gateways) as outcomes:
        dead = kill(fleet.engines[0], outcomes)
    failed = [outcome for outcome in outcomes if outcome.ending != "done"]
    assert all(o.began < dead and o.ending == (200, "engine_error") for o in failed), failed

    messages = user(fresh_text(40))
    assert [cached_tokens(server, messages) for server in (one, one, other, other)] == [0] * 4

    with under_load(fleet.gateways) as outcomes:
        kill(other, outcomes)
    assert {outcome.ending for outcome in outcomes if outcome.server is one} == {"done"}
    # Once its lease has run out, the survivor is the sole holder.
    eventually(lambda: cached_tokens(one, messages) > 0)


@pytest.mark.long
def test_keys_are_shared_and_a_lost_database_fails_closed(fleet):
    def statuses(key=0):
        body = {"prompt": "a", "max_tokens": 1}
        return [call(server, "/v1/completions", body, key).status_code for server in fleet.gateways]

    first = fleet.gateways[0]
    key = records("key", "add", "a", *first.flags)["key"]
    with under_load(fleet.gateways), open_store(first.data, fleet.database.url) as store:
        assert statuses(key) == [200, 200]
        store.keys.revoke(key)
        time.sleep(1)
        assert statuses(key) == [401, 401]

    fleet.database.stop()
    time.sleep(1)
    assert statuses() == [503, 503]
    line = refusal("tenant", "list", *first.flags)
    assert "cannot use the database postgres at 127.0.0.1" in line
    fleet.database.start()
    eventually(lambda: statuses() == [200, 200])
    assert statuses(key) == [401, 401]
    assert "hunter2" not in line + first.output()
