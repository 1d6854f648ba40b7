"""On PostgreSQL, a commit waits for no other gateway, and loses none of the ledger's promises."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest

from harness.partywall import gateway
from partywall.admin.billing import usage_rows
from partywall.store import inbox, ledger, poster
from partywall.store.allowances import Correction
from partywall.store.journal import JournalBatch
from partywall.store.ledger import Entry
from partywall.store.ledger_check import AlteredError, UnknownKeyError, check_ledger
from partywall.store.store import open_store
from partywall.store.usage import UsageKey
from tests.support.clients import call, eventually
from tests.support.marks import briefly


@pytest.fixture
def store(url, tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "_SECONDS_BETWEEN_LOOKS", 0)
    with open_store(tmp_path, url) as opened:
        opened.url = url
        # Tenants that have gone, so that the ledger starts empty.
        sql(
            opened,
            "INSERT INTO identities (id, name) SELECT n, n FROM unnest('{a,b,c,d}'::text[]) n",
        )
        yield opened


def batch(number, tenant="a"):
    made = JournalBatch(number, [Entry("request", {"n": number})])
    made.charges[UsageKey("2026-01-01", tenant, "m")].update(requests=1)
    return made


def commit(journal, *numbers, tenant="a"):
    for number in numbers:
        journal.commit(batch(number, tenant))


def sql(store, script):
    with psycopg.connect(store.url) as connection:
        cursor = connection.execute(script)
        return cursor.fetchall() if cursor.description else None


def check(store, *others):
    return check_ledger(store.ledger, [one.ledger.public_key for one in (store, *others)], None)


def recorded(store):
    return [entry.details["n"] for entry in store.ledger.entries() if entry.kind == "request"]


def charged(store, tenant=None):
    return {row["tenant"]: row["requests"] for row in usage_rows(store, tenant)}


@contextmanager
def in_the_middle_of_a_change(store):
    """With the store's lock, and more than any command would hold."""
    with store._database.changing() as connection:
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        connection.exec_driver_sql("LOCK ledger, usage IN EXCLUSIVE MODE")
        yield


def test_requests_are_answered_and_seen_while_the_stores_lock_is_held(store, tiny_folder):
    keys = [store.tenants.add("free").secret, store.tenants.add("held", concurrency=2).secret]
    models = {"m": {"source": tiny_folder}}
    with gateway(models, "--threads", 1, database=store.url, tenants=()) as server:
        with in_the_middle_of_a_change(store):
            body = {"prompt": "a", "max_tokens": 1}
            replies = [call(server, "/v1/completions", body, key) for key in keys * 3]
            assert [reply.status_code for reply in replies] == [200] * 6
            assert charged(store) == {"free": 3, "held": 3}
            waiting = [row for row in store.ledger.rows() if row.kind == "request"]
            ids = [reply.headers["x-request-id"] for reply in replies]
            assert [json.loads(row.details)["id"] for row in waiting] == ids
            assert {row.hash for row in waiting} == {None}
            store.fleet.report("another", [])
            assert store.fleet.renew("a replica", "a holder", 8) == 1
        eventually(lambda: sql(store, "SELECT sum(requests) FROM usage") == [(6,)])
        assert charged(store) == {"free": 3, "held": 3}
        with open_store(server.data, store.url) as its_own:
            assert check(store, its_own) >= 14


def test_a_copy_counts_once_before_and_after_it_is_chained(store):
    journal = store.new_journal()
    commit(journal, 1, 1, 2, 1)
    assert (charged(store), check(store)) == ({"a": 2}, 2)
    journal.chain()
    commit(journal, 2, 3)
    commit(journal, 4, tenant="b")
    assert (charged(store), charged(store, "b")) == ({"a": 3, "b": 1}, {"b": 1})
    assert recorded(store) == [1, 2, 3, 4]
    assert (charged(store), check(store)) == ({"a": 3, "b": 1}, 6)


def test_a_change_is_recorded_after_all_that_was_committed_before_it(store, monkeypatch):
    monkeypatch.setattr(inbox, "BATCHES_PER_READ", 2)
    commit(store.new_journal(), 1, 2, 3, 4, 5)
    store.models.quarantine("m", "primary")
    kinds = [entry.kind for entry in store.ledger.entries() if entry.kind != "batches"]
    assert kinds == ["request"] * 5 + ["admin"]


def test_writers_and_chainers_side_by_side_lose_and_repeat_nothing(store):
    def work(tenant):
        journal = store.new_journal()
        for number in range(1, 41):
            commit(journal, *[number] * random.choice([1, 1, 2]), tenant=tenant)
            if random.random() < 0.3:
                journal.chain()
                assert charged(store, tenant) == {tenant: number}

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, "abcd"))
    assert sorted(recorded(store)) == sorted([*range(1, 41)] * 4)
    assert (charged(store), check(store) > 160) == (dict.fromkeys("abcd", 40), True)


COPY = "INSERT INTO inbox SELECT * FROM saved"
TAMPERINGS = {
    "edited or forged": "UPDATE inbox SET body = replace(body, 'request', 'x') WHERE number = 4",
    "batch 4 of writer \\w+ is missing": "DELETE FROM inbox WHERE number = 4",
    "batch 3 of writer \\w+ is missing|and not at 3": (
        "DELETE FROM inbox WHERE number = 3; UPDATE batches SET number = 3"
    ),
    "and not at 99": "UPDATE batches SET number = 99",
    "batch 1 of writer \\w+ is repeated": f"{COPY}; DELETE FROM batches",
    "is missing": "UPDATE inbox SET id = 99 WHERE number = 3",
    "was edited or forged": "INSERT INTO inbox VALUES (99, 'w', 1, '{}', 'unsigned')",
}


@pytest.mark.parametrize("cause", briefly(*TAMPERINGS, count=3))
def test_tampering_with_the_inbox_shows_before_and_after_it_is_chained(store, cause):
    journal = store.new_journal()
    commit(journal, 1, 2)
    sql(store, "CREATE TABLE saved AS SELECT * FROM inbox")
    journal.chain()
    commit(journal, 3, 4, 5)
    assert check(store) == 6
    sql(store, TAMPERINGS[cause])
    for _ in range(2):
        with pytest.raises(AlteredError, match=cause):
            check(store)
        store.ledger.append([Entry("note", {})])


def test_the_chain_vouches_for_no_batch_under_an_unknown_key(store, tmp_path):
    with open_store(tmp_path / "another", store.url) as forger:
        commit(forger.new_journal(), 1)
        for _ in range(2):
            with pytest.raises(UnknownKeyError, match=forger.ledger.public_key):
                check(store)
            assert check(store, forger)
            store.ledger.append([Entry("note", {})])


def test_a_reader_with_another_key_or_none_signs_nothing(store, tmp_path):
    commit(store.new_journal(), 1, 2)
    with open_store(tmp_path / "another", store.url) as reader:
        assert (recorded(reader), reader.ledger.has_a_key) == ([1, 2], False)
        assert reader.ledger.public_key
        assert (recorded(reader), reader.ledger.head()[0]) == ([1, 2], 0)
    assert (store.ledger.head()[0], check(store)) == (3, 3)


def test_a_pruned_ledger_verifies(store):
    journal = store.new_journal()
    for number in (1, 2):
        commit(journal, number)
        journal.chain()
    store.ledger.prune_some(2**40)
    commit(journal, 3)
    assert (recorded(store), check(store), charged(store)) == ([3], 3, {"a": 3})


@pytest.mark.parametrize(("kept", "left"), [(2**20, [1, 2, 3, 4, 5]), (0, [1, 4, 5])])
def test_what_a_store_has_lost_is_posted_again_or_else_declared(store, kept, left, monkeypatch):
    monkeypatch.setattr(poster, "_MOST_BYTES_KEPT", kept)
    journal = store.new_journal()
    commit(journal, 1, 2, 3, 4)
    sql(store, "DELETE FROM inbox WHERE number > 1")
    commit(journal, 5)
    assert (recorded(store), charged(store)) == (left, {"a": len(left)})
    lost = [
        (e.details["first"], e.details["last"]) for e in store.ledger.entries() if e.kind == "lost"
    ]
    assert (lost, check(store)) == ([] if kept else [(2, 3)], len(left) + len(lost) + 1)


def test_quotas_are_exact_and_never_deadlock(store):
    for name in "abcdef":
        store.tenants.add(name, requests_per_minute=1, tokens_per_minute=1, concurrency=9)
    tenants = list(store.tenants.snapshot().tenants.values())

    def work(name):
        writer = store.allowances.new_writer()
        taken = [
            t.name
            for t in tenants[:3]
            if store.allowances.take(t, name, 0, [0])[0].shortfall is None
        ]
        for number in range(1, 9):
            corrections = [Correction(t, number % 2, 0) for t in random.sample(tenants, 6)]
            store.allowances.correct(name, corrections, writer, number)
            store.fleet.report(name, [])
            if name == "0" and number > 5:
                store.tenants.remove(tenants[number - 3].name)
        return taken

    with ThreadPoolExecutor(4) as pool:
        assert sorted(name for taken in pool.map(work, "0123") for name in taken) == ["a", "b", "c"]
