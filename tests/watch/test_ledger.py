import json
import random
import resource
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx2
import pytest

from harness.partywall import partywall
from harness.postgres import postgres
from partywall.store import ledger_check
from partywall.store.ledger import FIRST_HASH, Entry, chained
from partywall.store.ledger_check import AlteredError, check_ledger
from partywall.store.store import open_store
from tests.support.clients import call, command, eventually, records, refusal

TEXT = "/v1/completions"


def fill(ledger):
    for batch in range(4):
        ledger.append([Entry("request", {"n": n}, time=1000 + batch) for n in range(3)])


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path) as opened:
        fill(opened.ledger)
        yield opened


def check(store, head=None):
    return check_ledger(store.ledger, [store.ledger.public_key], head)


def tamper(store, script, rehash=False):
    with closing(sqlite3.connect(store.folder / "partywall.db")) as database, database:
        database.executescript(script)
        link = FIRST_HASH
        rows = database.execute("SELECT number, time_ms, kind, details FROM ledger")
        for row in sorted(rows) if rehash else []:
            link = chained(link, *row)
            database.execute("UPDATE ledger SET hash = ? WHERE number = ?", (link, row[0]))


@pytest.mark.parametrize("rehash", [False, True])
@pytest.mark.parametrize(
    "script",
    [
        "UPDATE ledger SET details = '{}' WHERE number = 5",
        "UPDATE ledger SET time_ms = 7 WHERE number = 12",
        "DELETE FROM ledger WHERE number = 5",
        "DELETE FROM ledger WHERE number <= 3",
        "DELETE FROM ledger WHERE number = 12",
        "UPDATE ledger SET number = -4 WHERE number = 4;"
        "UPDATE ledger SET number = 4 WHERE number = 5;"
        "UPDATE ledger SET number = 5 WHERE number = -4",
        "UPDATE ledger SET details = '{}', signature = NULL",
    ],
)
def test_any_change_shows_even_after_more_is_signed(store, script, rehash):
    assert check(store) == 12
    tamper(store, script, rehash)
    fill(store.ledger)
    with pytest.raises(AlteredError):
        check(store)


def test_a_cut_tail_shows_given_a_saved_head(store):
    data = ["--data", store.folder]
    head = command("ledger", "head", *data).stdout.strip()
    assert command("ledger", "verify", "--head", head, *data).returncode == 0
    assert len(records("ledger", "export", *data)) == 12
    tamper(store, "DELETE FROM ledger WHERE number > 9")
    result = command("ledger", "verify", "--head", head, *data)
    assert (result.returncode, "ends at entry 9" in result.stdout) == (1, True)


def test_a_ledger_signed_anew_with_another_key(store):
    with pytest.raises(AlteredError, match="unknown key"):
        check_ledger(store.ledger, ["another"], None)


def prunes_verifiably(store):
    for before, left in ((1001.5, 7), (1002.5, 5)):
        while store.ledger.prune_some(before):
            pass
        assert check(store) == left


def test_pruning_keeps_it_verifiable(store):
    prunes_verifiably(store)
    tamper(store, "DELETE FROM ledger WHERE number <= 12")
    with pytest.raises(AlteredError):
        check(store)


def test_in_postgresql(tmp_path):
    with postgres() as database, open_store(tmp_path, database.url) as store:
        fill(store.ledger)
        prunes_verifiably(store)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(fill, [store.ledger] * 4))
        assert check(store) == 53


def test_after_a_kill_it_verifies_and_holds_every_answered_request(tiny_folder, tmp_path, long):
    answered = set()
    keys = None

    def load(server, killed):
        with httpx2.Client(
            trust_env=False, headers={"authorization": f"Bearer {keys[0]}"}
        ) as client:
            while not killed.is_set():
                body = {"model": server.model, "prompt": "a", "stream": random.random() < 0.5}
                with (
                    suppress(httpx2.TransportError),
                    client.stream("POST", server.origin + TEXT, json=body) as reply,
                ):
                    answered.add(reply.headers["x-request-id"])
                    reply.read()

    for _ in range(50 if long else 2):
        with (
            partywall(tiny_folder, tenants=() if keys else "a", data=tmp_path) as server,
            ThreadPoolExecutor(8) as pool,
        ):
            keys = keys or server.keys
            killed = threading.Event()
            before = len(answered)
            callers = [pool.submit(load, server, killed) for _ in range(8)]
            eventually(lambda before=before: len(answered) > before + 20)
            time.sleep(random.random() / 5)
            server.process.kill()
            killed.set()
            assert [caller.result() for caller in callers] == [None] * 8
        with open_store(tmp_path) as store:
            assert check(store) >= len(answered)
            assert answered <= {
                e.details["id"] for e in store.ledger.entries() if e.kind == "request"
            }


def test_a_full_disk_fails_closed(tiny_folder):
    with partywall(tiny_folder) as server:
        unlimited = resource.RLIM_INFINITY
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, unlimited))
        for stream in (False, True):
            reply = call(server, TEXT, {"prompt": "a", "stream": stream})
            assert (reply.status_code, reply.json()["error"]["code"]) == (503, "ledger_unavailable")
        assert call(server, "/ready").status_code == 503
        logged = [json.loads(line) for line in server.output().splitlines() if line[:1] == "{"]
        assert "until the ledger can be written" in logged[0]["message"]
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        eventually(lambda: call(server, "/ready").is_success)
        assert call(server, TEXT, {"prompt": "a"}).status_code == 200
        assert records("ledger", "verify", "--data", server.data)["intact"]


def test_a_server_prunes_what_is_past_its_retention(store, tiny_folder, tmp_path):
    (config := tmp_path / "partywall.toml").write_text("retention_days = 1")
    with partywall(tiny_folder, "--config", config, data=store.folder):
        eventually(lambda: min(entry.time for entry in store.ledger.entries()) > 2000)
    assert records("ledger", "verify", "--data", store.folder)["intact"]


def test_a_head_that_was_pruned_is_neither_passed_nor_failed(store):
    rows = {row.number: row.hash for row in store.ledger.rows()}
    prunes_verifiably(store)
    data = ["--data", store.folder]
    assert "has been pruned" in refusal("ledger", "verify", "--head", f"2:{'0' * 64}", *data)
    # Where a prune ended, the ledger has signed what the hash was.
    for digest, status in ((rows[9], 0), (rows[8], 1)):
        assert command("ledger", "verify", "--head", f"9:{digest}", *data).returncode == status


def test_a_prune_in_the_middle_of_a_check_changes_nothing(store, monkeypatch):
    def prune_and_follow(rows, *more, follow=ledger_check._follow_the_chain):
        store.ledger.prune_some(1002.5)
        return follow(rows, *more)

    monkeypatch.setattr(ledger_check, "_follow_the_chain", prune_and_follow)
    assert check(store) == 12


def test_a_large_prune_is_many_small_transactions(store):
    for _ in range(60):
        store.ledger.append([Entry("request", {}, time=1005)] * 100)
    assert store.ledger.prune_some(2000)
    assert 3000 < check(store) < 5000


@pytest.mark.parametrize(
    "line", ["ledger verify", "ledger export", "usage", "tenant list", "incident list", "key list"]
)
def test_no_reading_command_makes_a_store(tmp_path, line):
    assert "there is no store" in refusal(*line.split(), "--data", tmp_path / "typo")
    assert not (tmp_path / "typo").exists()
