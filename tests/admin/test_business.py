"""What a billing system does, with nothing but HTTP."""

import csv
import io
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from decimal import Decimal

import openai
import pytest

from harness.partywall import gateway
from partywall.money import Price, amount_of, spelled
from tests.support.admin_port import PRICE, alerts_of, every, ok, printed, run, with_clients
from tests.support.clients import eventually, sdk
from tests.support.marks import briefly
from tests.support.reloading import reload

LONG_PROMPT = "the quick brown fox " * 8
ODD_PRICE = {"input": "0.123456789", "cached_input": "0.000000001", "output": 999999.5}


def cost_of(usage, price=PRICE):
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    tokens = (usage["prompt_tokens"] - cached, cached, usage["completion_tokens"])
    return sum(n * Decimal(str(p)) for n, p in zip(tokens, price.values(), strict=True)) / 10**6


def onboard(admin, count):
    def make(name):
        customer = {"name": name, "contact": f"it@{name}.example", "monthly_budget": "50.00"}
        ok(admin.post("/tenants", json=customer, headers={"idempotency-key": f"add {name}"}))
        retry = {"idempotency-key": f"key {name}"}
        return ok(admin.post(f"/tenants/{name}/keys", json={"label": "prod"}, headers=retry))["key"]

    return {name: make(name) for name in (f"customer-{n:03}" for n in range(count))}


def costs_in_the_ledger(admin, by):
    """By a tenant's name and a field of its requests."""
    requests = {}
    costs = Counter()
    for row in every(admin, "/ledger"):
        facts = json.loads(row["details"])
        if row["kind"] == "request":
            requests[facts["id"]] = (row["tenant"], facts[by])
        elif row["kind"] in ("response", "withheld"):
            costs[requests[facts["id"]]] += Decimal(facts["cost"])
    return costs


def costs_in(lines, by):
    costs = Counter()
    for line in lines:
        costs[line["tenant"], line[by]] += Decimal(line["cost"])
    return costs


@pytest.mark.parametrize("kind", briefly("sqlite", "postgresql"))
def test_from_onboarding_to_the_statement(open_shop, kind, request, long):
    database = {"database": request.getfixturevalue("url")} if kind == "postgresql" else {}
    count = 200 if long else 12
    with open_shop(**database) as shop:
        keys = onboard(shop.admin, count)
        head = ok(shop.admin.get("/ledger/head"))
        assert onboard(shop.admin, count) == keys
        assert ok(shop.admin.get("/ledger/head")) == head
        listed = every(shop.admin, "/tenants", limit=7)
        assert [(one["tenant"], one["keys"]) for one in listed[2:]] == [(n, 2) for n in keys]

        owed = Counter()
        for price in (PRICE, ODD_PRICE):
            shop.models[shop.model]["price"] = price
            changes = reload(shop, shop.models, **shop.settings)
            for name, key in [*keys.items()] * 2:
                usage = ok(shop.ask(key, LONG_PROMPT))["usage"]
                owed[name, shop.model] += cost_of(usage, price)
        assert usage["prompt_tokens_details"]["cached_tokens"] > 0
        assert changes == [
            "changed the price of @acme/tiny from 1.40 / 0.26 / 4.40 "
            "to 0.123456789 / 0.000000001 / 999999.5"
        ]

        statement = ok(shop.admin.get("/statement"))
        assert len(statement["lines"]) == 2 * count
        assert costs_in(statement["lines"], "model") == owed
        assert costs_in_the_ledger(shop.admin, "model") == owed
        assert Decimal(statement["total"]) == owed.total()
        assert costs_in(every(shop.admin, "/usage", limit=5), "model") == owed
        sheet = shop.admin.get("/statement", params={"by": "key", "format": "csv"}).text
        by_key = costs_in_the_ledger(shop.admin, "key_id")
        assert costs_in(csv.DictReader(io.StringIO(sheet)), "key_id") == by_key
        assert costs_in(every(shop.admin, "/usage", by="key"), "key_id") == by_key
        assert ok(shop.admin.get("/statement", params={"month": "2020-01"}))["total"] == "0"
        assert ok(shop.admin.get("/ledger/verify"))["intact"]


def test_a_key_is_rotated_with_no_failed_request(shop):
    tenant = shop.new_tenant("rotating")
    in_use = [tenant["key"]]
    answers = []
    done = threading.Event()

    def keep_asking():
        while not done.is_set():
            answers.append((key := in_use[-1], shop.ask(key).status_code))

    def until_more_with(key):
        seen = len(answers)
        eventually(lambda: sum(used == key for used, _ in answers[seen:]) > 3)

    with ThreadPoolExecutor(2) as pool:
        asking = [pool.submit(keep_asking) for _ in range(2)]
        try:
            until_more_with(tenant["key"])
            new = ok(shop.admin.post(f"/keys/{tenant['key_id']}/rotate"))
            until_more_with(tenant["key"])
            in_use.append(new["key"])
            until_more_with(new["key"])
            ok(shop.admin.post(f"/keys/{tenant['key_id']}/rotate", json={"overlap_seconds": 0}))
            until_more_with(new["key"])
        finally:
            done.set()
    assert [one.result() for one in asking] == [None, None]
    assert {status for _, status in answers} == {200}
    assert "expired at" in shop.ask(tenant["key"]).json()["error"]["message"]


def test_a_customer_is_warned_of_and_then_stopped_at_its_budget(shop):
    key = shop.new_tenant("thrifty")["key"]
    each = cost_of(ok(shop.ask(key))["usage"])
    ok(shop.admin.patch("/tenants/thrifty", json={"monthly_budget": f"{each * 10:f}"}))
    assert [shop.ask(key).status_code for _ in range(8)] == [200] * 8
    (warning,) = eventually(lambda: alerts_of(shop, "budget.warning", tenant="thrifty"))
    assert Decimal(warning.body["spent"]) in (each * 8, each * 9)
    assert [shop.ask(key).status_code for _ in range(3)] == [200, 429, 429]

    with pytest.raises(openai.RateLimitError, match="spent its budget") as refusal:
        sdk(shop, key).with_options(max_retries=5).completions.create(model=shop.model, prompt="a")
    assert (refusal.value.code, refusal.value.type) == ("insufficient_quota",) * 2
    assert refusal.value.request.headers["x-stainless-retry-count"] == "0"
    assert Decimal(ok(shop.get(key, "/v1/account"))["spent_this_month"]) == each * 10
    assert len(eventually(lambda: alerts_of(shop, "budget.exhausted", tenant="thrifty"))) == 1
    assert len(alerts_of(shop, "budget.warning", tenant="thrifty")) == 1

    ok(shop.admin.patch("/tenants/thrifty", json={"monthly_budget": 1}))
    assert shop.ask(key).status_code == 200


def test_many_requests_at_once_cannot_all_pass_on_the_last_of_a_budget(shop):
    each = cost_of(ok(shop.ask(shop.keys[0], "a", max_tokens=100))["usage"])
    key = shop.new_tenant("hasty", monthly_budget=f"{each * Decimal('2.5'):f}")["key"]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda _: shop.ask(key, "a", max_tokens=100), range(16)))
    codes = Counter(reply.json().get("error", {}).get("code") for reply in replies)
    assert codes == {None: 3, "insufficient_quota": 13}


@pytest.mark.long
def test_gateways_share_a_budget_and_alert_once(open_shop, url):
    with ExitStack() as stack:
        first = stack.enter_context(open_shop(database=url))
        other = gateway(first.models, "--threads", 1, tenants=(), **first.settings)
        second = stack.enter_context(with_clients(stack.enter_context(other)))
        key = first.new_tenant("shared", monthly_budget="0.0001")["key"]
        assert second.ask(key, model="=free").status_code == 200
        eventually(lambda: first.ask(key).status_code == 429)
        eventually(lambda: second.ask(key, model="=free").status_code == 429)
        eventually(lambda: alerts_of(first, "budget.exhausted"))
        ok(first.admin.post("/models/=free/quarantine"))
        eventually(lambda: second.ask(first.keys[0], model="=free").status_code == 503)
        ok(first.admin.post("/models/=free/restore"))
        eventually(lambda: alerts_of(first, "model.restored"))
    kinds = ["budget.exhausted", "budget.warning", "model.quarantined", "model.restored"]
    assert sorted(alert.body["type"] for alert in first.alerts) == kinds


def test_names_and_labels_stay_text_in_a_spreadsheet_and_out_of_headers_and_logs(shop):
    label = '=HYPERLINK("http://x"),\u00a0"é" <b>'
    shop.new_tenant("labelled")
    key = ok(shop.admin.post("/tenants/labelled/keys", json={"label": label}))["key"]
    reply = shop.ask(key, model="=free")
    assert "HYPERLINK" not in str(reply.headers) + shop.output()
    for by, column, cell in (("key", "label", f"'{label}"), ("model", "model", "'=free")):
        sheet = shop.get(key, "/v1/account/statement", by=by, format="csv")
        assert [line[column] for line in csv.DictReader(io.StringIO(sheet.text))] == [cell]
        line = ["statement", "labelled", "--by", by, *shop.flags]
        assert run(*line, "--csv").stdout.splitlines() == sheet.text.splitlines()
        assert printed(*line)["lines"][0][column] == cell[1:]
    for bad in ("a\r\nx-evil: 1", "\x1b[2J", "a\u2028b", "\0"):
        refused = shop.admin.post("/tenants/labelled/keys", json={"label": bad})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "label")


@pytest.mark.parametrize("text", ["0", "1", "10", "100.5", "0.000000000000001", "123456789012.25"])
def test_an_amount_is_spelled_as_it_was_read(text):
    assert spelled(amount_of(text)) == text


def test_a_cost_has_no_rounding_however_large():
    price = Price("999999999999.999999999", "0", "0.000000001")
    assert spelled(price.cost(10**15 + 1, 0, 1)) == "1000000000000000999999"
    assert spelled(-price.cost(0, 0, 3)) == "-0.000000000000003"
