"""An operator's and a customer's work in a browser, from start to end and across a restart."""

import csv
import json
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from harness.partywall import gateway
from harness.processes import free_port, running
from tests.support.admin_port import PRICE, printed, run, with_clients
from tests.support.browser import (
    act,
    browser_page,
    button,
    dialog,
    downloaded,
    error_beside,
    key_shown,
    rows_of,
    sign_in,
    submit,
)
from tests.support.clients import admin_origin, key_file
from tests.support.marks import briefly

MODEL = "@acme/tiny"
COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")


def figures_of(row):
    return [*(f"{row[name]:,}" for name in COUNTS), row["cost"]]


def go(page, section):
    page.get_by_role("navigation").get_by_role("link", name=section).click()
    expect(page.locator("[aria-current]")).to_have_text(section)


def add_a_tenant(page):
    go(page, "Tenants")
    expect(page.get_by_text("There are no tenants.")).to_be_visible()
    typed = {"Name": "Acme Inc", "Contact": "sec@acme.example", "Monthly budget": "$5"}
    act(page, "Add a tenant", typed)
    assert "with no currency" in error_beside(page, "Monthly budget")
    submit(page, {"Monthly budget": "5.00"})
    assert "cannot be a tenant's name" in error_beside(page, "Name")
    expect(page.get_by_label("Contact", exact=True)).to_have_value("sec@acme.example")
    submit(page, {"Name": "acme"})
    key = key_shown(page)
    expect(page.locator("h1")).to_contain_text("acme")
    assert key not in page.content()
    return key


def manage_it(page, shop, key):
    act(page, "Change", {"Requests a minute": "0"})
    assert "greater than or equal to 1" in error_beside(page, "Requests a minute")
    # What someone else sets meanwhile is not undone.
    printed("tenant", "set", "acme", "--concurrency", 7, *shop.flags)
    submit(page, {"Requests a minute": "6,000"})
    expect(page.locator("#facts")).to_contain_text("6,000")
    (tenant,) = printed("tenant", "list", *shop.flags)
    assert (tenant["requests_per_minute"], tenant["concurrency"]) == (6000, 7)

    act(page, "Add a key", {"Label": "Staging", "Expires": "2020-01-01"})
    assert "has passed" in error_beside(page, "Expires")
    dialog(page).get_by_label("other", exact=True).check()
    submit(page, {"Expires": "2099-01-01"})
    staging = key_shown(page)
    assert shop.ask(staging).status_code == 404  # it may use only the other model
    row = page.locator("#keys tr", has_text="Staging").filter(has_text="active")
    act(page, "Rotate", {"The old one goes on working for": "No time"}, within=row)
    successor = key_shown(page)
    expect(page.locator("#keys .badge", has_text="expired")).to_be_visible()
    assert [shop.ask(k, model="other").status_code for k in (staging, successor)] == [401, 200]
    act(page, "Revoke", said="is revoked", within=row)
    assert shop.ask(successor, model="other").status_code == 401

    button(page, "Suspend").click()
    button(dialog(page), "Close").click()
    assert shop.ask(key).status_code == 200  # it had only asked
    act(page, "Suspend", said="Suspended acme.")
    assert shop.ask(key).status_code == 403
    button(page, "Resume").click()
    expect(page.locator("#message")).to_contain_text("Resumed acme.")


def check_its_usage(page, shop, *tenant):
    """Against the commands."""
    days = printed("usage", *tenant, "--by", "day", *shop.flags)
    statement = printed("statement", *tenant, *shop.flags)
    expect(page.locator("#spend strong")).to_have_text(statement["total"])
    page.get_by_text("Each day's figures").click()
    assert rows_of(page, "days") == [[day["day"], *figures_of(day)] for day in days]
    rows = printed("usage", *tenant, *shop.flags)
    requests, prompt, cached, reply = (sum(row[name] for row in rows) for name in COUNTS)
    assert 0 < cached < prompt
    shown = [f"{requests:,}", f"{reply:,}", f"{round(100 * cached / prompt, 1)}%"]
    assert page.locator("#usage strong").all_inner_texts() == [*shown, statement["total"]]
    if tenant:
        lines = [[line["model"], *figures_of(line)] for line in statement["lines"]]
        assert rows_of(page, "statement") == lines
    return statement


def handle_an_incident(page, shop):
    go(page, "Incidents")
    act(page, "Open an incident", {"What was reported": "Acme saw a stranger's words."})
    assert "required" in error_beside(page, "Model")
    submit(page, {"Model": MODEL})
    expect(page.locator("#alert")).to_contain_text("is quarantined")
    (incident,) = printed("incident", "list", *shop.flags)
    (exposed,) = printed("incident", "report", incident["id"], *shop.flags)["tenants"]
    lists = ("may_have_leaked", "may_have_received", "differed", "cleared")
    page.locator("#exposed").wait_for()
    assert rows_of(page, "exposed") == [["acme", *(str(len(exposed[one])) for one in lists)]]

    go(page, "Overview")
    expect(page.locator("#summary .bad")).to_have_text("1 problem")
    page.get_by_role("link", name="Go to incident").click()
    act(page, "Set the window", {"From": "2020-01-01"})
    assert "required" in error_beside(page, "Reason")
    submit(page, {"Reason": "To be safe."})
    expect(page.locator("#exposure")).to_contain_text("To be safe.")
    act(page, "Publish notices", {"Your message": "We are sorry."}, "Published 1 notice.")
    expect(page.locator("#notices summary")).to_have_text("acme")
    act(page, "Restore", said="passed, and is restored")
    expect(page.locator("h1 .badge")).to_have_text("closed")
    expect(page.locator("#summary .good")).to_be_visible()
    return exposed["may_have_leaked"]


def read_as_the_customer(page, shop, exposed, folder):
    page.bring_to_front()
    page.reload()
    expect(page.locator(".notice")).to_contain_text("We are sorry.")
    listed = downloaded(page, button(page, "Download the list of requests"), folder)
    assert [json.loads(line)["id"] for line in listed.read_text().splitlines()] == exposed
    statement = check_its_usage(page, shop, "acme")
    sheet = downloaded(page, button(page, "Download the statement"), folder)
    costs = [row["cost"] for row in csv.DictReader(sheet.read_text().splitlines())]
    assert costs == [line["cost"] for line in statement["lines"]]
    evidence = downloaded(page, button(page, "Download the evidence"), folder)
    keys = downloaded(page, page.get_by_role("link", name="the operator's keys"), folder)
    assert run("evidence", "verify", evidence, "--key", keys).exit_code == 0


def read_the_ledger(page, shop):
    page.bring_to_front()
    go(page, "Ledger")
    page.get_by_label("Kind").select_option("request")
    page.get_by_label("Tenant").fill("acme")
    page.get_by_label("From").fill("last week")
    button(page, "Filter").click()
    assert "should be like" in error_beside(page, "From")
    page.get_by_label("From").fill("2020-01-01 09:30")
    button(page, "Filter").click()
    page.locator("#entries").wait_for()
    found = printed("ledger", "search", "--kind", "request", "--tenant", "acme", *shop.flags)
    assert len(found) > 3
    assert [row[1] for row in rows_of(page, "entries")] == [f"{e['number']:,}" for e in found]
    button(page, "Verify the chain").click()
    entries = printed("ledger", "verify", *shop.flags)["entries"]
    expect(page.locator("#message")).to_contain_text(f"Intact: {entries:,} entries.")


@pytest.mark.parametrize("store", briefly("postgresql", "sqlite"))
def test_from_a_first_tenant_to_its_erasure(store, tiny_folder, tmp_path, request):
    tiny = {"source": tiny_folder, "context": 1024, "cache_mb": 16}
    models = {MODEL: tiny | {"price": PRICE}, "other": tiny}
    settings = {"database": request.getfixturevalue("url")} if store == "postgresql" else {}
    flags = ("--threads", 1, "--admin-port", free_port())
    with ExitStack() as stack:
        server = stack.enter_context(gateway(models, *flags, tenants=(), **settings))
        shop = stack.enter_context(with_clients(server))
        printed("tenant", "remove", "default", *shop.flags)
        page = stack.enter_context(browser_page())
        fetched = []
        page.context.on("request", lambda one: fetched.append(one.url))
        origins = SimpleNamespace(admin=admin_origin(shop), api=shop.origin)

        sign_in(page, origins.admin, key_file(shop))
        expect(page.locator("#well")).to_be_visible()
        key = add_a_tenant(page)
        manage_it(page, shop, key)
        assert [shop.ask(key, "a" * 100).status_code for _ in range(3)] == [200] * 3
        customers = page.context.new_page()
        sign_in(customers, f"{origins.api}/account", key)

        page.bring_to_front()  # or Chromium draws it only once a second
        go(page, "Overview")
        hour = printed("status", "--data", shop.data)["last_hour"]
        figures = [hour["requests"], hour["failed"], f"{hour['median_ms']:,} ms"]
        assert page.locator("#last-hour strong").all_inner_texts()[:3] == list(map(str, figures))
        assert hour["requests"] == 5

        server.process.terminate()
        server.process.wait()
        expect(page.locator("#lost")).to_contain_text("out of date")
        stack.enter_context(running(server.process.args, server.port))
        expect(page.locator("#lost")).to_be_empty()
        check_its_usage(page, shop)  # with no new sign-in

        exposed = handle_an_incident(page, shop)
        read_as_the_customer(customers, shop, exposed, tmp_path)
        read_the_ledger(page, shop)

        go(page, "Tenants")
        page.get_by_role("searchbox").fill("SEC@")
        button(page, "Search").click()
        page.wait_for_url("**/tenants?search=*")
        (tenant,) = printed("tenant", "list", *shop.flags)
        figures = [str(tenant["keys"]), "6,000", tenant["spent_this_month"], "5.00"]
        assert rows_of(page, "tenants") == [["acme", "active", *figures]]
        page.get_by_role("link", name="acme").click()
        check_its_usage(page, shop, "acme")
        act(page, "Erase", {"Type its name to confirm": "acm"})
        assert error_beside(page, "Type its name to confirm") == "Type acme to go on."
        submit(page, {"Type its name to confirm": "acme"})
        expect(page.locator("#message")).to_contain_text("Erased.")
        assert printed("tenant", "list", *shop.flags) == []
        customers.reload()
        expect(button(customers, "Sign in")).to_be_visible()

        button(page, "Sign out").click()
        expect(button(page, "Sign in")).to_be_visible()
        ours = (origins.admin, origins.api, "blob:")
        assert [one for one in fetched if not one.startswith(ours)] == []
