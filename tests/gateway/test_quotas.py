"""Quotas, cache modes and usage."""

import csv
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness.partywall import gateway, tenants_in
from harness.postgres import postgres
from tests.support.clients import (
    cached_tokens,
    call,
    command,
    eventually,
    fresh_text,
    metric,
    records,
    refusal,
    run,
    sdk,
    user,
)

TEXT = "/v1/completions"
ENDLESS = {"max_tokens": 8000, "n": 64, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def fleet(tiny_folder):
    """Two gateways on one PostgreSQL."""
    with ExitStack() as stack:
        database = stack.enter_context(postgres()).url
        models = {"tiny": {"source": tiny_folder}}
        starts = (gateway(models, "--threads", 1, database=database, tenants=t) for t in ("ab", ()))
        one, other = map(stack.enter_context, starts)
        one.database = database
        yield one, other


def add(fleet, name, **settings):
    with tenants_in(fleet[0].data, fleet[0].database) as tenants:
        return tenants.add(name, **settings).secret


def ask(server, key, prompt="a", max_tokens=1):
    return call(server, TEXT, {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}, key)


def test_gateways_share_a_rate_which_can_be_changed_while_they_serve(fleet):
    one, other = fleet
    key = records("tenant", "add", "rated", "--requests-per-minute", 3, *one.flags)["key"]
    replies = [ask(server, key) for server in fleet * 2]
    assert [reply.status_code for reply in replies] == [200, 200, 200, 429]
    assert 1 <= int(replies[-1].headers["retry-after"]) <= 20
    assert "3 requests a minute" in replies[-1].json()["error"]["message"]
    assert ask(other, one.keys[1]).status_code == 200
    records("tenant", "set", "rated", "--rpm", "none", *one.flags)
    eventually(lambda: all(ask(other, key).status_code == 200 for _ in range(4)))
    assert "from 1, or `none`" in refusal("tenant", "set", "rated", "--tpm", "0", *one.flags)


def test_of_requests_that_come_together_only_the_quota_passes(fleet):
    key = add(fleet, "bursty", requests_per_minute=2)
    with ThreadPoolExecutor(12) as pool:
        statuses = pool.map(lambda server: ask(server, key).status_code, fleet * 6)
    assert sorted(statuses) == [200] * 2 + [429] * 10


def test_tokens_count_in_and_out_and_a_refusal_costs_none(fleet):
    key = add(fleet, "wordy", tokens_per_minute=100)
    assert ask(fleet[0], key, "a" * 9000).status_code == 400
    assert ask(fleet[0], key, "a" * 80, max_tokens=80).status_code == 200
    refused = ask(fleet[1], key)
    assert refused.status_code == 429
    assert 1 <= int(refused.headers["retry-after"]) <= 37


def test_concurrency_comes_back_when_a_caller_leaves_or_finishes(fleet):
    (one, other) = fleet
    key = add(fleet, "single", concurrency=1)
    with sdk(one, key).completions.create(model="tiny", prompt="a", stream=True, **ENDLESS):
        assert [ask(server, key).status_code for server in fleet] == [429, 429]
    eventually(lambda: ask(other, key).status_code == 200)
    assert [ask(server, key).status_code for server in fleet * 5] == [200] * 10
    (row,) = eventually(
        lambda: [row for row in records("usage", "single", *one.flags) if row["requests"] == 12]
    )
    assert row["completion_tokens"] > 11, "the cancelled stream was not charged for"


def test_usage_as_a_table_json_and_csv(fleet):
    key = add(fleet, "billed")
    flags = fleet[0].flags
    for server in (*fleet, fleet[0]):
        ask(server, key, "a" * 20, max_tokens=3)
    ask(fleet[0], key, "")
    counts = {"requests": 3, "prompt_tokens": 60, "cached_tokens": 16, "completion_tokens": 9}
    (row,) = eventually(
        lambda: [r for r in records("usage", "billed", *flags) if counts.items() <= r.items()]
    )
    table = command("usage", "billed", "--since", row["day"], *flags).stdout
    assert table.split() == [*map(str.upper, row), *map(str, row.values())]
    written = command("usage", "billed", "--csv", *flags).stdout
    assert list(csv.DictReader(io.StringIO(written))) == [{k: str(v) for k, v in row.items()}]
    assert records("usage", "--until", "2020-01-01", *flags) == []


def test_end_users_are_kept_apart(fleet):
    server = fleet[0]
    messages = user(fresh_text(20))
    apart = add(fleet, "apart", cache="user")
    together = add(fleet, "together")
    visits = [{"user": "ann"}, {"user": "bob"}, {"safety_identifier": "ann", "user": "cy"}, {}, {}]
    visits += [{"cache_salt": "ann"}] * 2

    def hits(key):
        return [cached_tokens(server, messages, key, **fields) > 0 for fields in visits]

    assert hits(apart) == [False, False, True, False, False, False, False]
    assert hits(together) == [False, True, True, True, True, False, True]


def test_on_sqlite_a_cache_that_is_off_keeps_nothing_and_workers_ai_has_its_code(tiny_folder):
    with gateway({"tiny": {"source": tiny_folder, "replay": 0}}) as server:
        messages = user(fresh_text(20))
        cached_tokens(server, messages)
        assert metric(server, "partywall_pages", state="owned") > 0
        records("tenant", "set", "a", "--cache", "off", "--rpm", 3, *server.flags)
        eventually(lambda: metric(server, "partywall_pages", state="owned") == 0)
        assert [cached_tokens(server, messages) for _ in range(3)] == [0] * 3
        assert metric(server, "partywall_pages", state="owned") == 0
        refused = run(server, {"prompt": "a"})
        assert (refused.status_code, refused.json()["errors"][0]["code"]) == (429, 3036)
