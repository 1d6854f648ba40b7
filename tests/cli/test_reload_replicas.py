"""Upstream replicas and runtimes come and go by a reload, and no request fails."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from aiohttp import web

from harness.partywall import gateway, partywall, upstream
from partywall.admin.exposure import exposure_report
from partywall.lifecycle.descriptions import FleetLoad, drain_of
from partywall.store.ledger import Entry
from partywall.store.model_store import Incident
from partywall.store.store import open_store
from tests.support.clients import admin, call, command, eventually, metric, records
from tests.support.marks import briefly
from tests.support.reloading import (
    complete,
    listing,
    reload,
    service_of,
    try_to_reload,
    under_load,
)
from tests.support.stand_in import stand_in


class Scene:
    def __init__(self, server, engines, table):
        self.server = server
        self.engines = engines
        self.table = table

    def replicas(self, model="m"):
        return {one["url"]: one for one in listing(self.server).get(model, {}).get("replicas", [])}

    def until(self, engine, model="m", **facts):
        def holds():
            return facts.items() <= self.replicas(model).get(engine.origin, {}).items()

        eventually(holds, patience=120)

    def reload(self, *engines, **settings):
        return reload(self.server, {"m": self.table(*engines, **settings)})


@pytest.fixture(scope="module")
def running(tiny, tiny_folder):
    def table(*engines, **settings):
        settings = {"tokenizer": tiny_folder, "replay": 0, "context": 1024, **settings}
        return upstream("sglang", *engines, **settings)

    with ExitStack() as stack:
        engines = [stack.enter_context(stand_in(tiny)) for _ in range(3)]
        server = stack.enter_context(gateway({"m": table(engines[0])}, key=tiny.keys[0]))
        yield Scene(server, engines, table)


@pytest.fixture
def scene(running):
    """Each test starts with the first engine alone."""
    running.reload(running.engines[0])
    running.until(running.engines[0], state="serving", draining=False)
    yield running
    for engine in running.engines:
        engine.intercept = None
    assert "Traceback" not in running.server.output()
    assert metric(running.server, "partywall_task_deaths_total") == 0


def tenants_requests_to(engine):
    return sum((one.body or {}).get("prompt") == "a b" for one in list(engine.seen))


def holding(engine, wanted):
    """The engine keeps each request that is `wanted` until the event is set."""
    released = threading.Event()

    async def hold(request, body):
        while body and wanted(body) and not released.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    engine.intercept = hold
    return released


def after_more(replies, count=12):
    goal = len(replies) + count
    eventually(lambda: len(replies) >= goal)


def test_a_replica_is_added_and_another_drained_and_removed_under_load(scene):
    server = scene.server
    old, new, _ = scene.engines
    released = holding(old, lambda body: body.get("prompt") == "slow")
    with ThreadPoolExecutor() as pool, under_load(server, "m") as replies:
        slow = pool.submit(complete, server, "m", prompt="slow")
        try:
            eventually(lambda: "slow" in [(one.body or {}).get("prompt") for one in old.seen])
            assert scene.reload(old, new) == [f"added {new.origin} to m"]
            eventually(lambda: tenants_requests_to(new), patience=120)
            assert metric(server, "partywall_replica_state", replica=new.origin, state="serving")

            changes = scene.reload(old, new, draining=[old.origin])
            assert changes == [f"began draining {old.origin} of m"]
            scene.until(old, draining=True, under_way=1, drained=False)
            assert "draining, with 1 under way" in admin(server, "/state").text
        finally:
            released.set()
        assert slow.result().is_success
        scene.until(old, under_way=0, drained=True)
        had = tenants_requests_to(old)
        assert f"{old.origin}: drained" in command("model", "list", *server.flags).stdout

        assert scene.reload(new) == [f"removed {old.origin} from m"]
        eventually(lambda: list(scene.replicas()) == [new.origin])
        after_more(replies)
    assert tenants_requests_to(old) == had
    assert old.origin not in admin(server, "/metrics").text


def test_a_changed_model_serves_from_its_old_runtime_until_the_new_one_is_admitted(scene):
    server = scene.server
    old, _, new = scene.engines
    released = holding(new, lambda body: True)
    with under_load(server, "m") as replies:
        models = {"m": scene.table(new, context=1000), "later": scene.table(new, context=900)}
        try:
            assert reload(server, models) == [
                "gave m a new runtime, for its context, urls",
                "added later",
            ]
            eventually(lambda: listing(server)["m"]["successors"])
            after_more(replies)
            assert "the old runtime serves until" in admin(server, "/state").text
            assert call(server, "/v1/models/m").json()["max_model_len"] == 1024
            assert listing(server)["later"]["state"] == "starting"
            assert [call(server, path).status_code for path in ("/health", "/ready")] == [200, 200]
            assert reload(server, models) == [], "its admission goes on"
        finally:
            released.set()
        eventually(lambda: call(server, "/v1/models/m").json()["max_model_len"] == 1000, 120)
        eventually(lambda: "the former primary of m has drained" in server.output())
        had = tenants_requests_to(old)
        after_more(replies)
    assert tenants_requests_to(old) == had


@pytest.mark.parametrize("how", briefly("drained", "removed"))
def test_the_only_replica_is_exchanged_in_one_reload_with_no_gap(scene, how):
    old, new, _ = scene.engines
    with under_load(scene.server, "m"):
        if how == "drained":
            scene.reload(old, new, draining=[old.origin])
            scene.until(old, drained=True)
        else:
            scene.reload(new)
            eventually(lambda: list(scene.replicas()) == [new.origin], patience=120)


def test_a_runtime_that_is_refused_never_takes_over(scene):
    old, _, broken = scene.engines
    broken.intercept = lambda request, body: web.Response(status=401)
    scene.reload(broken, context=1000)
    eventually(lambda: "check api_key_env" in str(listing(scene.server)["m"]["successors"]))
    assert complete(scene.server, "m").is_success
    scene.reload(old)
    eventually(lambda: listing(scene.server)["m"]["successors"] == [])
    assert complete(scene.server, "m").is_success


def test_a_version_that_becomes_known_bad_stops_serving(scene):
    models = {"m": scene.table(scene.engines[0])}
    entry = {"runtime": "sglang", "since": "1.0.0", "reason": "it mixes batches"}
    assert reload(scene.server, models, known_bad=[entry]) == ["changed known_bad"]
    eventually(lambda: "it mixes batches" in str(listing(scene.server)["m"]["cause"]))
    assert complete(scene.server, "m").status_code == 503


@pytest.mark.long
def test_a_faulty_replica_that_was_taken_out_for_a_restore_returns_on_trial(scene):
    server = scene.server
    sound, faulty, _ = scene.engines
    with service_of(server) as service, open_store(server.data) as store:
        details = {"role": "primary", "runtime": "sglang", "replica": faulty.origin, "since": 0}
        details |= {"detector": "partition", "summary": "It leaked."}
        store.models.open_incident(Incident.new("m", details))
        restored = service.restore_model("m")
        assert (restored["cause"], restored["untested"]) == (None, [faulty.origin])
        epoch = store.models.settings("m").epoch

        eventually(lambda: complete(server, "m").is_success)
        moved = {"m": scene.table(sound), "other": scene.table(faulty)}
        assert "is held back from m" in try_to_reload(server, moved)["cause"]
        # Neither a new runtime nor ranks that the record does not name get it in.
        had = tenants_requests_to(faulty)
        description = faulty.describe
        faulty.describe = lambda: web.json_response(json.loads(description().text) | {"dp_size": 2})
        is_admitted = threading.Event()
        released = holding(faulty, lambda body: is_admitted.is_set())
        try:
            scene.reload(sound, faulty, context=1000)
            ranks = [f"{faulty.origin}#rank={rank}" for rank in (0, 1)]
            eventually(lambda: metric(server, "partywall_replica_state", replica=ranks[1]), 120)
            is_admitted.set()
            eventually(lambda: all(scene.replicas().get(r, {}).get("on_trial") for r in ranks))
            for salt in range(12):
                assert complete(server, "m", cache_salt=str(salt)).is_success
            assert tenants_requests_to(faulty) == had
        finally:
            released.set()
        eventually(lambda: not store.models.settings("m").untested, patience=300)
        probed = {e.details["replica"] for e in store.ledger.entries() if e.kind == "probe"}
        assert (set(ranks) <= probed, store.models.settings("m").epoch) == (True, epoch)
        faulty.describe = description


def test_a_report_has_what_reached_the_faulty_engine_under_an_earlier_name(tmp_path):
    def exchange(request, model, replica):
        facts = {"id": request, "tenant": "a", "model": model, "role": "primary", "builds": ["1"]}
        return [Entry("request", facts), Entry("response", {"id": request, "replicas": [replica]})]

    with open_store(tmp_path) as store:
        store.ledger.append(exchange("before ranks", "former", "http://a"))
        store.ledger.append(exchange("on another engine", "former", "http://b"))
        store.ledger.append(exchange("on a removed replica", "m", "http://c"))
        details = {"role": "primary", "runtime": "sglang", "replica": "http://a#rank=1"}
        details |= {"detector": "replay", "summary": "", "since": time.time(), "builds": ["1"]}
        store.models.open_incident(incident := Incident.new("m", details))
        with exposure_report(store, incident) as report:
            leaked = list(report["tenants"][0]["may_have_leaked"])
    assert leaked == ["before ranks", "on a removed replica"]


@pytest.mark.long
def test_a_new_runtime_takes_over_a_real_engine_whose_slots_the_old_one_holds(tiny_llamacpp):
    with tiny_llamacpp() as engine, gateway({"m": upstream("llamacpp", engine)}) as server:
        eventually(lambda: complete(server, "m").is_success, patience=120)
        with under_load(server, "m") as replies:
            reload(server, {"m": upstream("llamacpp", engine, context=700)})
            eventually(lambda: "the former primary of m has drained" in server.output(), 300)
            after_more(replies)
        assert call(server, "/v1/models/m").json()["max_model_len"] == 700
        eventually(lambda: listing(server)["m"]["replicas"][0]["reuses"])


def test_an_engine_is_drained_only_once_no_gateway_model_or_rank_uses_it():
    def model(*replicas, retiring=()):
        replicas = [
            dict(zip(("url", "draining", "under_way"), one, strict=True)) for one in replicas
        ]
        return {
            "role": "primary",
            "roles": {"primary": {"replicas": replicas}},
            "retiring": retiring,
        }

    def drain_beside(*others):
        own = model(("http://a#rank=0", True, 0))
        return drain_of(FleetLoad([own, *others]).added_to(own)["replicas"][0])

    assert drain_beside(model(("http://a#rank=0", True, 0), ("http://b", False, 9))) == "drained"
    assert drain_beside(model(("http://a#rank=0", True, 2))) == "draining, with 2 under way"
    for other in (
        model(("http://a#rank=0", False, 0)),
        model(("http://a#rank=1", True, 1)),
        model(retiring=[{"replicas": ["http://a"]}]),
    ):
        assert "still uses" in drain_beside(other)


@pytest.mark.long
def test_one_command_reloads_every_gateway_of_a_data_folder(scene, tiny):
    server = scene.server
    old, new, _ = scene.engines
    flags = ["--config", server.config]
    env = {"ENGINE_KEY": tiny.keys[0]}
    with partywall(None, *flags, tenants=(), data=server.data, env=env) as second:
        second.keys = server.keys
        with under_load(server, "m"), under_load(second, "m"):
            scene.reload(old, new)
            scene.until(new, state="serving")
            scene.reload(old, new, draining=[old.origin])
            eventually(lambda: "still uses" in admin(server, "/state").text)
            results = records("reload", *server.flags)
            assert sorted(bool(one["changes"]) for one in results) == [False, True]
            scene.until(old, drained=True)
