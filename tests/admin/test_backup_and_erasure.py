"""A backup has everything, and an erasure leaves nothing."""

import json
import shutil
import sqlite3
import zipfile
from contextlib import closing

import pytest

from harness.partywall import partywall
from partywall.admin.billing import usage_rows
from partywall.errors import SetupError
from partywall.store import erasure
from partywall.store.journal import JournalBatch
from partywall.store.ledger import Entry
from partywall.store.store import open_store
from partywall.store.usage import UsageKey
from tests.support.admin_port import every, ok, printed, run, with_clients
from tests.support.clients import eventually
from tests.support.engine import ROOT
from tests.support.marks import briefly
from tests.support.reloading import under_load

NAME = "wayne-enterprises"
SECRETS = [NAME, "bruce@manor.example", "alfred@manor.example", "the cave"]


def config_for(folder, url):
    (config := folder / "partywall.toml").write_text(f'database = "{url}"' if url else "")
    return config


@pytest.mark.parametrize("kind", briefly("sqlite", "postgresql"))
def test_a_backup_taken_under_load_restores_in_an_empty_folder(
    kind, request, tmp_path, tiny_folder, long
):
    def on_postgresql():
        with request.getfixturevalue("open_shop")(database=request.getfixturevalue("url")) as shop:
            return back_up(shop)

    def back_up(shop):
        with under_load(shop, shop.model, pause=0) as replies:
            eventually(lambda: len(replies) > 10)
            answered = [one.headers["x-request-id"] for one in replies]
            head = printed("backup", tmp_path / "backup.zip", *shop.flags)["head"]
        return shop.keys, answered, head, ok(shop.get("x", "/.well-known/partywall.json"))

    keys, answered, head, signers = (
        on_postgresql() if kind == "postgresql" else back_up(request.getfixturevalue("shop"))
    )
    assert (tmp_path / "backup.zip").stat().st_mode & 0o077 == 0
    data = tmp_path / "restored"
    assert printed("restore", tmp_path / "backup.zip", "--data", data)["intact"]
    assert printed("ledger", "verify", "--head", head, "--data", data)["intact"]
    with open_store(data) as store:
        charged = [e.details for e in store.ledger.entries() if e.details.get("charged")]
        assert sum(row["requests"] for row in usage_rows(store)) == len(charged)
    assert set(answered) <= {one["id"] for one in charged}
    assert {file.stat().st_mode & 0o077 for file in data.iterdir()} == {0}
    if long:
        with partywall(tiny_folder, data=data, tenants=()) as server, with_clients(server):
            assert server.ask(keys[0]).status_code == 200
            assert ok(server.get("x", "/.well-known/partywall.json")) == signers


@pytest.fixture
def backup(tmp_path):
    """Of a store with a tenant, and a charge that a gateway could not commit."""
    with open_store(tmp_path / "first") as store:
        store.tenants.add("a", models=["m"], monthly_budget="5", suspended=True)
        batch = JournalBatch(1, [Entry("note", {})])
        batch.charges[UsageKey("2026-01-01", store.tenants.named("a").id, "m")].update(requests=1)
        store.new_journal().set_aside([batch])
    printed("backup", tmp_path / "backup.zip", "--data", tmp_path / "first")
    return tmp_path / "backup.zip"


def test_a_backup_moves_a_store_to_postgresql_and_back(backup, url, tmp_path):
    shared = ["--data", tmp_path / "second", "--config", config_for(tmp_path, url)]
    printed("restore", backup, *shared)
    printed("backup", tmp_path / "again.zip", *shared)
    printed("restore", tmp_path / "again.zip", "--data", tmp_path / "third")
    tenants = printed("tenant", "list", "--data", tmp_path / "first")
    for flags in (shared, ["--data", tmp_path / "third"]):
        assert printed("tenant", "list", *flags) == tenants
        assert [row["requests"] for row in printed("usage", *flags)] == [1]
        assert printed("ledger", "verify", *flags) == {"intact": True, "entries": 2}
    with pytest.raises(SetupError, match="in use"):
        run("restore", backup, "--data", tmp_path / "fourth", *shared[2:])
    assert list((tmp_path / "fourth").iterdir()) == []


def test_neither_command_overwrites_anything_or_takes_a_bad_file(backup, tmp_path):
    (cut := tmp_path / "cut.zip").write_bytes(backup.read_bytes()[:-100])
    flipped = bytearray(backup.read_bytes())
    flipped[len(flipped) // 2] ^= 1
    (tmp_path / "flipped.zip").write_bytes(flipped)
    first = ["--data", tmp_path / "first"]
    new = ["--data", tmp_path / "new"]
    for line, words in (
        (["backup", backup, *first], "exists"),
        (["backup", tmp_path / "no/folder.zip", *first], "cannot write"),
        (["backup", tmp_path / "other.zip", *new], "no store"),
        (["restore", backup, *first], "not empty"),
        (["restore", cut, *new], "damaged"),
        (["restore", tmp_path / "flipped.zip", *new], "damaged"),
        (["restore", tmp_path / "missing.zip", *new], "No such file"),
    ):
        with pytest.raises(SetupError, match=words):
            run(*line)
    assert list((tmp_path / "new").iterdir()) == []


def test_a_restore_says_if_the_ledger_was_altered(backup, tmp_path):
    with closing(sqlite3.connect(tmp_path / "first/partywall.db")) as database, database:
        database.execute("UPDATE ledger SET time_ms = 0")
    printed("backup", tmp_path / "altered.zip", "--data", tmp_path / "first")
    with zipfile.ZipFile(tmp_path / "altered.zip", "a") as archive:
        archive.writestr("../outside.key", "")
    result = run("restore", tmp_path / "altered.zip", "--data", tmp_path / "new")
    assert (result.exit_code, "ALTERED: entry 1" in result.stdout) == (1, True)
    assert list(tmp_path.rglob("outside.key")) == []


def left_in(folder, secrets=SECRETS):
    files = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]
    return [word for word in secrets if any(word.encode() in data for data in files)]


def test_after_an_erasure_no_file_has_the_name_or_the_contact(shop):
    shop.new_tenant(NAME)
    ok(shop.admin.delete(f"/tenants/{NAME}"))  # it had been a customer before
    body = {"name": NAME, "contact": SECRETS[1], "concurrency": 5, "monthly_budget": "0.00001"}
    tenant = ok(shop.admin.post("/tenants", json=body, headers={"idempotency-key": "erased"}))
    ok(shop.admin.patch(f"/tenants/{NAME}", json={"contact": SECRETS[2]}))
    key = ok(shop.admin.post(f"/tenants/{NAME}/keys", json={"label": SECRETS[3]}))["key"]
    assert [shop.ask(key).status_code, shop.ask(key).status_code] == [200, 429]
    total = ok(shop.admin.get("/statement", params={"tenant": NAME}))["total"]
    assert left_in(shop.data) == SECRETS

    with under_load(shop, shop.model):
        erased = ok(shop.admin.post(f"/tenants/{NAME}/erase"))
    assert (len(erased["erased"]), erased["ledger_entries_with_its_name"]) == (2, 0)
    assert left_in(shop.data) == []
    assert shop.ask(key).status_code == 401
    assert printed("ledger", "verify", *shop.flags)["intact"]
    assert (
        ok(shop.admin.get("/statement", params={"tenant": tenant["tenant_id"]}))["total"] == total
    )
    shown = [every(shop.admin, path) for path in ("/ledger", "/ledger/changes", "/usage")]
    metrics = shop.admin.get(shop.admin.base_url.join("/metrics")).text
    assert [word for word in SECRETS if word in json.dumps(shown) + metrics] == []


def test_an_erasure_also_reaches_the_copies_that_sqlite_leaves_in_its_pages(tmp_path, monkeypatch):
    def left_after_erasing(folder):
        with open_store(folder) as store:
            store.tenants.add(NAME)
            # As a page is left when its rows have moved to another.
            with closing(sqlite3.connect(folder / "partywall.db")) as database, database:
                database.execute("PRAGMA secure_delete = OFF")
                database.execute("UPDATE tenants SET contact = ?", [SECRETS[1] + " " * 500])
                database.execute("UPDATE tenants SET contact = NULL")
            erasure.erase(store.log, NAME)
            return left_in(folder)

    assert left_after_erasing(tmp_path / "sound") == []
    monkeypatch.setattr(erasure, "_rebuild", lambda *_: None)
    assert SECRETS[1] in left_after_erasing(tmp_path / "faulty")


def test_an_erasure_that_a_reader_holds_up_says_so_and_can_be_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(erasure, "_SECONDS_TO_EMPTY_THE_LOG", 0)
    with open_store(tmp_path) as store:
        store.tenants.add(NAME)
        with store.ledger.at_one_moment() as connection:
            connection.exec_driver_sql("SELECT * FROM ledger").all()
            with pytest.raises(SetupError, match="erase it again"):
                erasure.erase(store.log, NAME)
        assert left_in(tmp_path) == [NAME]
        with pytest.raises(SetupError, match="no tenant"):
            erasure.erase(store.log, NAME)
        assert left_in(tmp_path) == []


def test_an_erasure_on_postgresql_leaves_no_row_with_the_name(url, tmp_path):
    flags = ["--data", tmp_path, "--config", config_for(tmp_path, url)]
    printed("tenant", "add", NAME, "--contact", SECRETS[1], *flags)
    printed("key", "add", NAME, "--label", SECRETS[3], *flags)
    printed("tenant", "erase", NAME, *flags)
    printed("backup", tmp_path / "backup.zip", *flags)
    assert printed("restore", tmp_path / "backup.zip", "--data", tmp_path / "copy")["intact"]
    assert left_in(tmp_path / "copy") == []


def test_only_the_entries_that_a_release_wrote_keep_an_erased_name(tmp_path):
    data = shutil.copytree(ROOT / "tests/release/115c44e/sqlite", tmp_path / "data")
    (data / "expected.json").unlink()
    flags = ["--data", data]
    with pytest.raises(SetupError, match="left as it is"):
        run("backup", tmp_path / "backup.zip", *flags)
    used = printed("usage", *flags)
    tenant = next(t for t in printed("tenant", "list", *flags) if t["contact"])
    name = tenant["tenant"]
    # A gateway of that time had stopped with a charge unwritten.
    unwritten = {
        "writer": "w",
        "batches": [[1, [], [[["2020-01-01", name, "m", name], {"requests": 7}]]]],
    }
    (data / "unwritten-w.json").write_text(json.dumps(unwritten))
    with open_store(data) as store:
        store.new_journal()
    assert printed("usage", name, *flags)[0]["requests"] == 7

    rows = printed("ledger", "export", *flags)
    named = [row for row in rows if json.loads(row["details"]).get("tenant") == name]
    assert (
        printed("tenant", "erase", name, *flags)["ledger_entries_with_its_name"] == len(named) > 0
    )
    assert left_in(data, [tenant["contact"]]) == []
    assert len(printed("usage", *flags)) == len(used) + 1
    assert name not in {row["tenant"] for row in printed("usage", *flags)}
    assert printed("ledger", "verify", *flags)["intact"]
