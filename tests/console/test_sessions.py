"""A session is only as good as its credential, and ends for good."""

from contextlib import contextmanager

import pytest

from harness.partywall import altered, partywall
from tests.support.admin_port import client, ok
from tests.support.clients import admin_origin, eventually, key_file

FROM_A_PAGE = {"x-partywall-console": "1", "host": "console.example"}


@pytest.fixture(scope="module")
def shop(open_shop):
    with open_shop() as server:
        yield server


@contextmanager
def signed_in(server, key, **headers):
    with client(admin_origin(server), None) as http:
        reply = http.post("/sign-in", json={"key": key}, headers=FROM_A_PAGE | headers)
        http.set_cookie = reply.headers["set-cookie"]
        http.headers.update(FROM_A_PAGE | {"cookie": http.set_cookie.partition(";")[0]})
        http.headers["x-partywall-console"] = ok(reply)["proof"]
        yield http


def test_the_cookie_holds_no_key_and_no_script_can_read_it(shop):
    with signed_in(shop, key_file(shop), origin="https://console.example") as http:
        assert key_file(shop) not in http.set_cookie + http.headers["x-partywall-console"]
        assert {"HttpOnly", "Secure", "SameSite=lax"} <= set(http.set_cookie.split("; "))
        ok(http.post("/admin/v1/tenants", json={"name": "by-a-session"}))


def test_who_cannot_sign_in_is_told_why(shop):
    with client(admin_origin(shop), None) as http:

        def refusal(key, headers=FROM_A_PAGE):
            reply = http.post("/sign-in", json={"key": key}, headers=headers)
            assert "set-cookie" not in reply.headers
            return f"{reply.status_code} {reply.json()['error']['message']}"

        assert {refusal(key)[:3] for key in ("", None, ["a"], "é", "0" * 64)} == {"401"}
        assert "signs in at /account" in refusal(shop.keys[0])
        assert "403 This key can only read /metrics" in refusal(key_file(shop, "metrics"))
        assert "403 This needs the header" in refusal(key_file(shop), {})
        assert refusal("a" * 5000).startswith("413")


def test_only_a_program_is_asked_for_a_password(shop):
    with client(admin_origin(shop), None) as http:
        assert http.get("/").headers["www-authenticate"].startswith("Basic")
        page = http.get("/", headers={"accept": "text/html"})
    assert (page.status_code, page.headers["www-authenticate"][:6]) == (401, "Bearer")
    assert "tiny" not in page.text


def test_a_viewer_cannot_make_itself_more(shop):
    with signed_in(shop, key_file(shop, "viewer")) as http:
        assert http.post("/admin/v1/tenants", json={"name": "x"}).status_code == 403
        cookie = http.headers["cookie"]
        *_, expires, _ = cookie.split("~")
        forgeries = [cookie.replace("viewer.key", "admin.key"), cookie.replace(expires, "9" * 11)]
        statuses = [http.get("/", headers={"cookie": c}).status_code for c in (cookie, *forgeries)]
        assert statuses == [200, 401, 401]


def test_a_sign_out_holds_on_another_gateway_and_a_session_expires(shop):
    soon = altered(
        "import partywall.console.sessions as sessions\nsessions._SECONDS_SIGNED_IN = -1"
    )
    flags = ("--config", shop.config)
    with (
        partywall(None, *flags, tenants=(), data=shop.data, command=soon) as other,
        signed_in(shop, key_file(shop)) as http,
        signed_in(shop, key_file(shop)) as second,
        signed_in(other, key_file(shop)) as expired,
    ):
        there = admin_origin(other)
        assert [one.get(there).status_code for one in (http, expired)] == [200, 401]
        ok(http.post("/sign-out"))
        assert http.get("/").status_code == 401
        eventually(lambda: http.get(there).status_code == 401)
        assert second.get(there).status_code == 200


def test_the_customers_page_shows_only_its_own(shop):
    ours, theirs = (shop.new_tenant(n, contact=f"{n}@example.com") for n in ("ours", "theirs"))
    ok(shop.ask(theirs["key"]))
    page = shop.get(ours["key"], "/account", tenant="theirs", name="theirs").text
    assert ("ours@example.com" in page, "theirs" in page) == (True, False)
    assert "Nothing was used" in page
    assert "Nothing was used" not in shop.get(theirs["key"], "/account").text
    assert shop.get(key_file(shop), "/account").status_code == 401
    assert shop.get(ours["key"], "/account", month="soon").status_code == 400
