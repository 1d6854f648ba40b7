"""Real gateways under load, while a real primary is lost and its streaming standby takes over."""

import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from types import SimpleNamespace

import httpx2
import psycopg
import pytest

from harness.partywall import gateway
from harness.postgres import pgbouncer, postgres, standby_of, url_of
from partywall.admin.billing import usage_rows
from partywall.store.database import StoreError
from partywall.store.ledger_check import check_ledger
from partywall.store.model_store import Incident
from partywall.store.store import open_store
from partywall.store.tenant_store import Snapshot
from tests.support.clients import call, eventually
from tests.support.marks import briefly

TEXT = "/v1/completions"
BODY = {"model": "m", "prompt": "abc", "max_tokens": 2, "ignore_eos": True}
TOKENS = 5


@contextmanager
def fleet_on(url, model, folder):
    """Two gateways, a tenant with no quota, and one with room for only its own callers."""
    with ExitStack() as stack:
        with open_store(folder, url) as store:
            keys = [
                store.tenants.add("free").secret,
                store.tenants.add("held", concurrency=4).secret,
            ]
        models = {"m": {"source": model, "replay": 0}}
        starts = [gateway(models, "--threads", 1, database=url, tenants=()) for _ in range(2)]
        servers = list(map(stack.enter_context, starts))
        for server in servers:
            server.keys = keys
            shutil.copy(folder / "ledger.key", server.data)
        yield servers


@contextmanager
def under_load(servers):
    """Yields the replies so far."""
    replies = []
    finished = threading.Event()

    def caller(server, key):
        headers = {"authorization": f"Bearer {server.keys[key]}"}
        with httpx2.Client(trust_env=False, headers=headers, timeout=60) as client:
            while not finished.is_set():
                began = time.monotonic()
                reply = client.post(server.origin + TEXT, json=BODY)
                when = {"began": began, "ended": time.monotonic(), "by": (server.port, key)}
                identity = reply.headers["x-request-id"]
                replies.append(SimpleNamespace(id=identity, status=reply.status_code, **when))
                finished.wait(0.1 * reply.is_error)

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(caller, one, key) for one in servers for key in (0, 1) * 2]
        try:
            served_since(replies, 0)
            yield replies
        finally:
            finished.set()
        for one in callers:
            one.result()


def served_since(replies, moment):
    """Waits for each tenant to be served by each gateway. Returns when the last one first was."""

    def answers():
        return [reply for reply in replies if reply.began > moment and reply.status == 200]

    eventually(lambda: sum(n >= 5 for n in Counter(a.by for a in answers()).values()) == 4)
    return max({answer.by: answer.ended for answer in answers()[::-1]}.values())


def each_answer_is_charged_once(replies, folder, url):
    answered = {reply.id for reply in replies if reply.status == 200}
    assert {reply.status for reply in replies} <= {200, 429, 503}
    with open_store(folder, url) as store:

        def billed():
            rows = usage_rows(store)
            return sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)

        eventually(lambda: billed() == TOKENS * len(answered))  # a refund is not waited for
        entries = [e for e in store.ledger.entries() if e.details.get("id") in answered]
        assert Counter((e.details["id"], e.kind) for e in entries) == {
            (identity, kind): 1 for identity in answered for kind in ("request", "response")
        }
        assert check_ledger(store.ledger, [store.ledger.public_key], None) > 2 * len(answered)


@contextmanager
def crashed(primary):
    primary.stop()
    yield


@contextmanager
def made_read_only(primary):
    primary.set("default_transaction_read_only", "on")
    yield


FAULTS = {
    "crashed": crashed,
    "frozen": lambda primary: primary.frozen(),
    "read-only": made_read_only,
}
ROUTES = ("a pgbouncer each", "hosts", "pgbouncer")
CASES = [(fault, route) for route in ROUTES for fault in FAULTS]


@pytest.mark.parametrize(("fault", "route"), briefly(*CASES))
def test_a_failover_loses_no_answer_and_charges_none_twice(
    fault, route, tiny_folder, tmp_path, long
):
    with ExitStack() as stack:
        primary = stack.enter_context(postgres())
        standby = stack.enter_context(standby_of(primary, synchronous=True))
        behind = {"hosts": [], "pgbouncer": [primary], "a pgbouncer each": [standby, primary]}
        poolers = [stack.enter_context(pgbouncer(node)) for node in behind[route]]
        servers = stack.enter_context(
            fleet_on(url_of(*poolers or [standby, primary]), tiny_folder, tmp_path)
        )
        with under_load(servers) as replies:
            assert {reply.status for reply in replies} == {200}
            with FAULTS[fault](primary):
                lost = time.monotonic()
                standby.promote()
                if route == "pgbouncer":
                    poolers[0].switch_to(standby)
                seconds = served_since(replies, time.monotonic()) - lost
            # The old primary may now be back, and believe that it still is one.
            served_since(replies, time.monotonic())
        print(f"{fault}, by way of {route}: served again after {seconds:.1f} seconds")
        assert seconds < 10 or not long
        each_answer_is_charged_once(replies, tmp_path, standby.url)


@pytest.mark.long
def test_a_wait_on_a_frozen_node_ends_once_pgbouncer_leads_to_another(tmp_path):
    """The statement has no time limit of its own, and no other is held up to give the node away."""
    with (
        ThreadPoolExecutor(1) as pool,
        postgres() as primary,
        standby_of(primary, synchronous=True) as standby,
        pgbouncer(primary) as pooler,
        open_store(tmp_path, pooler.url) as store,
    ):
        store.tenants.add("a", concurrency=1)
        known = store.tenants.snapshot_after(Snapshot(-1, {}, {}))
        request = (known.tenants["a"], "gateway", 0, [0])
        with closing(psycopg.connect(primary.url)) as holder:  # a commit would never end
            holder.execute("LOCK TABLE allowances")
            waiting = pool.submit(store.allowances.take, *request)
            eventually(lambda: primary.sql("SELECT FROM pg_locks WHERE NOT granted"))
            with primary.frozen():
                standby.promote()
                pooler.switch_to(standby)

                def has_ended():
                    with suppress(StoreError):
                        store.tenants.snapshot_after(known)
                    return waiting.done()

                eventually(has_ended, patience=20)
                assert "stopped answering" in str(waiting.exception())
                assert store.allowances.take(*request)[0].shortfall is None


@contextmanager
def cut_off(standby):
    """From here on, it hears nothing more of its primary."""
    standby.set("primary_conninfo", "")
    eventually(lambda: not standby.sql("SELECT FROM pg_stat_wal_receiver"))
    yield


@pytest.mark.long
def test_no_request_is_answered_while_the_synchronous_standby_is_away(tiny_folder, tmp_path):
    with (
        postgres() as primary,
        standby_of(primary, synchronous=True) as standby,
        fleet_on(primary.url, tiny_folder, tmp_path) as servers,
    ):
        with under_load(servers) as replies:
            standby.stop()
            away = time.monotonic()
            eventually(lambda: sum(one.began > away and one.status == 503 for one in replies) > 8)
            assert [one for one in replies if one.began > away and one.status == 200] == []
            standby.start()
            served_since(replies, time.monotonic())
        each_answer_is_charged_once(replies, tmp_path, primary.url)


@pytest.mark.long
def test_gateways_make_good_what_an_asynchronous_standby_had_missed(tiny_folder, tmp_path):
    with (
        postgres() as primary,
        standby_of(primary, synchronous=False) as standby,
        fleet_on(url_of(primary, standby), tiny_folder, tmp_path) as servers,
        open_store(tmp_path, primary.url) as store,
    ):
        revoked = store.keys.add("free").secret
        with under_load(servers) as replies, cut_off(standby):
            store.keys.revoke(revoked)
            eventually(
                lambda: (
                    {call(one, "/v1/models", key=revoked).status_code for one in servers} == {401}
                )
            )
            served_since(replies, time.monotonic())
            primary.stop()
            standby.promote()
            served_since(replies, time.monotonic())
        assert [call(one, TEXT, BODY, revoked).status_code for one in servers] == [401, 401]
        assert all("gone back in time" in server.output() for server in servers)
        each_answer_is_charged_once(replies, tmp_path, standby.url)


@pytest.mark.long
def test_a_place_that_a_failover_left_taken_is_given_back(url, tiny_folder, tmp_path):
    with open_store(tmp_path, url) as store:
        key = store.tenants.add("a", concurrency=1).secret
        tenant = store.tenants.snapshot().tenants["a"]
        with gateway({"m": {"source": tiny_folder}}, database=url, tenants=()) as server:
            assert call(server, TEXT, BODY, key).is_success
            (name,) = eventually(store.fleet.reports)
            assert store.allowances.take(tenant, name, 0, [0])[0].shortfall is None
            eventually(
                lambda: store.allowances.take(tenant, "another", 0, [0])[0].shortfall is None
            )


def test_a_node_that_was_left_behind_is_not_believed_and_lifts_nothing(tmp_path):
    with (
        postgres() as primary,
        standby_of(primary, synchronous=False) as standby,
        open_store(tmp_path, primary.url) as store,
    ):
        key = store.tenants.add("a").secret
        eventually(lambda: standby.sql("SELECT FROM pg_tables WHERE tablename = 'keys'"))
        eventually(lambda: standby.sql("SELECT FROM keys"))
        with cut_off(standby), open_store(tmp_path, standby.url) as stale:
            store.keys.revoke(key)
            incident = Incident.new("m", {"role": "primary", "detector": "operator"})
            store.models.open_incident(incident)
            seen = store.tenants.snapshot_after(Snapshot(-1, {}, {}))

            assert len(stale.tenants.snapshot().keys) == 1, "a command may read it"
            for known in (seen, stale.tenants.snapshot()):
                with pytest.raises(StoreError, match="it is read-only"):
                    stale.tenants.snapshot_after(known)

            standby.promote()
            for now in (stale.tenants.snapshot_after(seen), stale.tenants.snapshot()):
                assert (now.keys, now.models) == ({}, seen.models)
                assert now.open_incidents == [incident]
            assert check_ledger(stale.ledger, [store.ledger.public_key], None) == 4


@pytest.mark.long
def test_pgbouncer_moved_to_a_stale_standby_gives_only_503s(tiny_folder, tmp_path):
    with (
        postgres() as primary,
        standby_of(primary, synchronous=False) as standby,
        pgbouncer(primary) as pooler,
        fleet_on(pooler.url, tiny_folder, tmp_path) as servers,
    ):

        def statuses():
            return {call(server, "/v1/models").status_code for server in servers}

        with cut_off(standby):
            pooler.switch_to(standby)
            eventually(lambda: statuses() == {503})
            with open_store(tmp_path, primary.url) as store:
                store.keys.revoke(servers[0].keys[0])
            assert statuses() == {503}
            assert "it is read-only" in servers[0].output()
            pooler.switch_to(primary)
            eventually(lambda: statuses() == {401})


@pytest.mark.long
def test_everything_works_behind_pgbouncer(tiny_folder, tmp_path):
    with (
        postgres() as database,
        pgbouncer(database) as pooler,
        ThreadPoolExecutor(3) as pool,
    ):

        def migrate(name):
            with open_store(tmp_path, pooler.url) as store:
                store.tenants.add(name)

        list(pool.map(migrate, "abc"))
        with fleet_on(pooler.url, tiny_folder, tmp_path) as servers:
            with under_load(servers) as replies:
                eventually(lambda: len(replies) > 60)
            assert {reply.status for reply in replies} == {200}
            each_answer_is_charged_once(replies, tmp_path, pooler.url)
            assert ["cannot use the database" in one.output() for one in servers] == [False] * 2
