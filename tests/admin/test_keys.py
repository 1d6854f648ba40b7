"""A key's settings, a tenant's suspension, and what a reply says of its quotas."""

import hashlib
import re
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from partywall.gateway.rate_headers import rate_headers
from partywall.store.allowances import Grant
from partywall.store.tenant_store import Tenant
from tests.support.admin_port import every, ok, printed
from tests.support.clients import admin_origin, eventually, key_file
from tests.support.engine import ROOT


def add_key(shop, tenant, **settings):
    return ok(shop.admin.post(f"/tenants/{tenant}/keys", json=settings))


def in_seconds(seconds):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()


def test_a_key_expires_and_shows_its_last_use(shop):
    shop.new_tenant("expiring")
    key = add_key(shop, "expiring", label="CI", expires_at=in_seconds(3600))
    assert (key["last_used"], shop.ask(key["key"]).status_code) == (None, 200)

    def listed():
        return {one["label"]: one for one in every(shop.admin, "/tenants/expiring/keys")}

    eventually(lambda: listed()["CI"]["last_used"])
    assert listed()[None]["last_used"] is None
    eventually(
        lambda: (
            shop.admin.patch(f"/keys/{key['id']}", json={"expires_at": in_seconds(0.5)}).is_success
        )
    )
    eventually(lambda: listed()["CI"]["state"] == "expired")
    assert shop.ask(key["key"]).status_code == 401
    assert shop.get(key["key"], "/v1/account").status_code == 401
    printed("key", "set", key["id"], "--expires", "none", *shop.flags)
    eventually(lambda: shop.ask(key["key"]).status_code == 200)


def test_a_key_can_only_narrow_its_tenants_models(shop):
    shop.new_tenant("narrow")
    key = add_key(shop, "narrow", models=["=free"], expires_at=in_seconds(86_400 * 30))
    successor = ok(shop.admin.post(f"/keys/{key['id']}/rotate"))
    assert successor["expires_at"] >= key["expires_at"] > successor["replaces"]["expires_at"]
    for one in (key["key"], successor["key"]):
        assert [shop.ask(one, model=name).status_code for name in shop.models] == [404, 200]
        assert [model["id"] for model in ok(shop.get(one, "/v1/models"))["data"]] == ["=free"]
        assert [model["name"] for model in ok(shop.get(one, "/v1/account"))["models"]] == ["=free"]
    ok(shop.admin.patch("/tenants/narrow", json={"models": [shop.model]}))
    assert [shop.ask(key["key"], model=name).status_code for name in shop.models] == [404, 404]


def test_a_key_from_elsewhere_is_imported_by_its_hash(shop):
    key = "sk-Zq3v9_LiteLLM-style"
    sha256 = hashlib.sha256(key.encode()).hexdigest()
    shop.new_tenant("moving")
    imported = add_key(shop, "moving", sha256=sha256.upper())
    assert imported["key"] is None
    assert ok(shop.ask(key))["receipt"]["key_id"] == imported["id"]
    assert shop.admin.post("/tenants/a/keys", json={"sha256": sha256}).status_code == 409
    assert printed("key", "revoke", key, *shop.flags)["id"] == imported["id"]
    eventually(lambda: shop.ask(key).status_code == 401)


def test_a_suspended_tenant_is_told_so_and_can_read_its_account(shop):
    key = shop.new_tenant("late", suspended=True)["key"]
    for reply in (shop.ask(key), shop.get(key, "/v1/models")):
        assert (reply.status_code, reply.json()["error"]["code"]) == (403, "account_suspended")
    assert ok(shop.get(key, "/v1/account"))["suspended"] is True
    ok(shop.admin.patch("/tenants/late", json={"suspended": False}))
    assert shop.ask(key).status_code == 200


def limits_in(reply):
    return {k[12:]: value for k, value in reply.headers.items() if k.startswith("x-ratelimit-")}


def test_replies_and_refusals_say_what_is_left_of_each_quota(shop):
    key = shop.new_tenant("limited", requests_per_minute=2, tokens_per_minute=1000)["key"]
    first, second, third = (shop.ask(key, "a" * 400, stream=n == 1) for n in range(3))
    assert limits_in(first) == {
        "limit-requests": "2",
        "remaining-requests": "1",
        "reset-requests": "30s",
        "limit-tokens": "1000",
        "remaining-tokens": "900",
        "reset-tokens": "6s",
    }
    assert third.status_code == 429
    assert [limits_in(one)["remaining-requests"] for one in (second, third)] == ["0", "0"]
    assert limits_in(shop.ask(shop.keys[0])) == {}


@pytest.mark.parametrize(
    ("used", "reset"), [(0, "0s"), (0.02, "20ms"), (1.5, "1.5s"), (360, "6m0s")]
)
def test_a_reset_is_written_as_openai_writes_it(used, reset):
    tenant = Tenant("a", 0, b"", tokens_per_minute=60)
    assert rate_headers(tenant, Grant(None, 0, used))["x-ratelimit-reset-tokens"] == reset


@pytest.mark.long
def test_the_manuals_script_imports_litellms_teams_and_keys(shop, url, monkeypatch, capsys):
    def sha256(key):
        return hashlib.sha256(key.encode()).hexdigest()

    with psycopg.connect(url) as litellm:
        litellm.execute(f"""
            CREATE TABLE "LiteLLM_TeamTable" (team_id text, models text[], rpm_limit bigint,
                tpm_limit bigint, max_parallel_requests int, blocked bool);
            CREATE TABLE "LiteLLM_VerificationToken" (team_id text, token text, key_alias text,
                models text[], expires timestamp(3), blocked bool);
            INSERT INTO "LiteLLM_TeamTable" VALUES ('5c1f-team', '{{}}', 60, NULL, NULL, false);
            INSERT INTO "LiteLLM_VerificationToken" VALUES
                ('5c1f-team', '{sha256("sk-live")}', 'prod', '{{}}', '2099-01-01', NULL),
                ('5c1f-team', '{sha256("sk-blocked")}', NULL, '{{}}', NULL, true),
                ('5c1f-team', '{sha256("sk-expired")}', NULL, '{{}}', '2001-01-01', NULL)
        """)
    monkeypatch.setenv("LITELLM_DATABASE_URL", url)
    monkeypatch.setenv("PARTYWALL_ADMIN_URL", admin_origin(shop))
    monkeypatch.setenv("PARTYWALL_ADMIN_KEY", key_file(shop))
    monkeypatch.setenv("no_proxy", "*")
    (script,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/litellm.md").read_text())
    for _ in range(2):
        exec(script, names := {})
        names["litellm"].close()
    assert capsys.readouterr().out == ""
    replies = [shop.ask(key) for key in ("sk-live", "sk-blocked", "sk-expired")]
    assert [reply.status_code for reply in replies] == [200, 401, 401]
    assert limits_in(replies[0])["limit-requests"] == "60"
