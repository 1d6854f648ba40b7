"""What tenants of a running server can and cannot learn of each other."""

import sqlite3
from contextlib import closing

import pytest

from harness.partywall import partywall
from tests.support.clients import admin, cached_tokens, call, eventually, fresh_text, records, user

SUPPORT = "You answer questions about orders, refunds and deliveries for a shop. " * 3


@pytest.fixture(scope="module")
def platform(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    (folder / "support.txt").write_text(SUPPORT + "\n")
    (folder / "partywall.toml").write_text(
        "sentinel = 0\n"
        f'[models."@acme/tiny"]\nsource = "{tiny_folder}"\nshared_prompts = ["support.txt"]\n'
        "cache_mb = 1\ncontext = 1024\n"
    )
    with partywall(None, "--config", folder / "partywall.toml") as running:
        running.model = "@acme/tiny"
        yield running


def add_tenant(server, name, *flags):
    return records("tenant", "add", name, "--data", server.data, *flags)["key"]


def test_b_gets_no_hit_on_as_prompt(server):
    messages = user(fresh_text(300))
    own_template, first, repeat = (cached_tokens(server, messages, key) for key in (0, 1, 0))
    assert max(own_template, first) <= 16
    assert repeat > 300


def test_a_salt_narrows_a_tenant_and_never_joins_two(platform):
    messages = user(fresh_text(40))
    callers = [(0, "x"), (1, "x"), (0, "y"), (0, "x")]
    hits = [cached_tokens(platform, messages, key, cache_salt=salt) > 0 for key, salt in callers]
    assert hits == [False, False, False, True]


def test_a_second_key_shares_its_tenants_cache(platform):
    messages = user(fresh_text(40))
    cached_tokens(platform, messages)
    key = records("key", "add", "a", "--data", platform.data)["key"]
    assert cached_tokens(platform, messages, key) > 200


def test_a_shared_prompt_is_cached_for_all_and_what_follows_is_not(platform):
    messages = [{"role": "system", "content": SUPPORT}, *user(fresh_text(40))]
    first, other, repeat = (cached_tokens(platform, messages, key) for key in (0, 1, 0))
    assert len(SUPPORT) - 16 < first == other < len(SUPPORT) + 16
    assert repeat > first + 200


@pytest.mark.parametrize("reserve", [0, 2048])
def test_only_a_reserve_outlasts_other_tenants(platform, reserve):
    key = add_tenant(platform, f"reserve-{reserve}", "--cache-reserve", reserve)
    prompts = [user(fresh_text(130)) for _ in range(2)]
    for messages in prompts:
        cached_tokens(platform, messages, key)
    for flood in range(6):
        cached_tokens(platform, user(fresh_text(130)), flood % 2)
    assert (cached_tokens(platform, prompts[0], key) > 800) == bool(reserve)


def test_purge_empties_one_tenants_cache(platform):
    messages = user(fresh_text(20))
    cached_tokens(platform, messages, 0)
    cached_tokens(platform, messages, 1)
    records("tenant", "purge", "a", "--data", platform.data)
    eventually(lambda: cached_tokens(platform, messages, 0) == 0)
    assert cached_tokens(platform, messages, 1) > 0


def test_a_tenant_that_reuses_a_name_inherits_nothing(platform):
    messages = user(fresh_text(20))
    old = add_tenant(platform, "passing")
    cached_tokens(platform, messages, old)
    records("tenant", "remove", "passing", "--data", platform.data)
    assert cached_tokens(platform, messages, add_tenant(platform, "passing")) == 0
    assert call(platform, "/v1/models", key=old).status_code == 401


def test_a_revoked_key_stops_working(platform):
    key = add_tenant(platform, "careless")
    assert call(platform, "/v1/models", key=key).status_code == 200
    records("key", "revoke", key, "--data", platform.data)
    eventually(lambda: call(platform, "/v1/models", key=key).status_code == 401)


def test_without_its_database_it_refuses_and_then_recovers(platform):
    def rename(old, new):
        with closing(sqlite3.connect(platform.data / "partywall.db")) as database:
            database.execute(f"ALTER TABLE {old} RENAME TO {new}")

    rename("revision", "lost")
    eventually(lambda: call(platform, "/v1/models").status_code == 503)
    assert call(platform, "/ready").status_code == 503
    rename("lost", "revision")
    eventually(lambda: call(platform, "/v1/models").status_code == 200)


def test_no_prompt_or_key_is_logged_or_stored(platform):
    canary = "canary-7f3a91c2"
    for fields in ({}, {"temperature": canary}, {canary: 1}, {"model": canary}):
        call(
            platform, "/v1/chat/completions", {"messages": user(canary), "max_tokens": 2, **fields}
        )
    call(platform, f"/{canary}", key=canary)
    files = [path for path in platform.data.rglob("*") if path.is_file()]
    kept = platform.output().encode() + b"".join(path.read_bytes() for path in files)
    kept += admin(platform, "/metrics").content + admin(platform, "/").content
    assert b"cache_secret" in kept
    assert b"partywall_requests_total{" in kept
    assert [secret for secret in (canary, *platform.keys) if secret.encode() in kept] == []
