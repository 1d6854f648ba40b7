"""The overview is red whenever anything is wrong, and the models' page can put it right."""

import re
import sqlite3
import subprocess
from contextlib import ExitStack, closing
from urllib.parse import quote

import pytest
from aiohttp import web
from playwright.sync_api import expect

from harness.launching import COMMAND
from harness.partywall import lab
from harness.postgres import postgres
from partywall.errors import SetupError
from partywall.gateway.recent_traffic import RecentTraffic
from partywall.lab.drill import Audience, drill
from partywall.lab.fault_list import find_fault
from partywall.lab.lab_server import LabConsole
from tests.support.admin_port import client, ok, printed, run
from tests.support.browser import act, browser_page, button, rows_of, serious_flaws, sign_in
from tests.support.clients import admin, admin_origin, call, eventually, key_file, user
from tests.support.marks import briefly
from tests.support.proxy import hide_cache_counts
from tests.support.stand_in import CHAT, behind_a_gateway, completions_in

HELLO = {"messages": user("Hello"), "max_tokens": 1}


def kinds(server):
    problems = admin(server, "/admin/v1/status").json()["problems"]
    return {one["kind"] for one in problems if one["level"] == "problem"}


@pytest.mark.long
def test_replicas_are_drained_switched_and_missed(tiny, tiny_folder):
    fallback = {"fallback": {"source": tiny_folder, "context": 256}}
    with behind_a_gateway(tiny, tiny_folder, 2, fallback, tenants="abcdef") as scene:
        server = scene.server
        first, second = scene.engines

        def engines_used():
            before = [len(completions_in(one)) for one in scene.engines]
            assert {call(server, CHAT, HELLO, key).status_code for key in range(6)} == {200}
            return [
                len(completions_in(one)) - n for one, n in zip(scene.engines, before, strict=True)
            ]

        with browser_page() as page:
            sign_in(page, admin_origin(server), key_file(server))
            expect(page.locator("#problems")).to_contain_text("served without the guard")
            page.get_by_role("link", name="Go to the model").click()
            row = page.locator("#replicas-primary tr", has_text=first.origin)
            expect(row).to_contain_text("Passed")
            act(page, "Drain", said="It is draining.", within=row)
            expect(row.locator("td").nth(1)).to_contain_text("drained")
            assert engines_used() == [0, 6]
            ok(admin(server, "/admin/v1/reload", method="POST"))  # which must not undo it

            # One that is draining may stop, and nothing is wrong.
            first.describe = lambda: web.Response(status=500)
            first.intercept = lambda *_: web.Response(status=500)
            expect(row.locator(".badge").first).to_have_text("refused")
            assert kinds(server) == {"unguarded"}
            button(row, "Put back").click()
            expect(page.locator("[data-kind=replica_down]")).to_contain_text(first.origin)
            assert serious_flaws(page) == []
            (model,) = printed("model", "list", *server.flags)
            listed = [[one["url"], one["state"]] for one in model["replicas"]]
            assert [one[:2] for one in rows_of(page, "replicas-primary")] == listed

            act(page, "Switch", said="go to the fallback")
            assert engines_used() == [0, 0]
            page.locator("#fallback .key", has_text=re.compile(r"^f \d")).wait_for()
            act(page, "Quarantine", said="It is quarantined.")
            expect(page.locator("#problems")).to_contain_text("its primary (sglang) serves")
            expect(page.locator("#fallback .key")).to_have_count(0)
            assert engines_used() == [0, 6]
        assert run("status", "--data", server.data).exit_code == 1
        with pytest.raises(SetupError, match=f"--replica: .*{second.origin}"):
            run("model", "drain", "m", "--replica", "http://gpu-9", *server.flags)
        with pytest.raises(SetupError, match="is not draining"):
            run("model", "drain", "m", "--replica", second.origin, "--undo", *server.flags)


@pytest.mark.long
def test_a_blind_sentinel_is_a_problem_until_it_can_see(tiny, tiny_folder):
    with behind_a_gateway(tiny, tiny_folder, sentinel=1) as scene:
        server = scene.server

        def probes():
            (model,) = printed("model", "list", *server.flags)
            return {one["probe"]: one for one in model["roles"]["primary"]["checks"]["probes"]}

        assert "sentinel_blind" not in kinds(server)
        scene.engine.rewrite = hide_cache_counts
        eventually(lambda: "sentinel_blind" in kinds(server))
        scene.engine.rewrite = None
        eventually(lambda: "sentinel_blind" not in kinds(server))
        eventually(lambda: probes().get("partition", {}).get("no_leak_found"))
        assert "<td>partition" in admin(server, "/model?name=m").text


def test_it_is_red_and_can_be_signed_in_to_while_the_database_is_away(open_shop, long):
    with postgres() as database, open_shop(database=database.url) as shop, browser_page() as page:
        sign_in(page, admin_origin(shop), key_file(shop))
        expect(page.locator("#well")).to_be_visible()
        with ExitStack() as outage:
            # A frozen one takes longer to give up on.
            outage.enter_context(database.frozen()) if long else database.stop()
            expect(page.locator("#problems")).to_contain_text("The store does not answer")
            expect(page.locator("#well")).to_have_count(0)
        database.stop()
        button(page, "Sign out").click()
        button(page, "Sign in").wait_for()
        sign_in(page, f"{admin_origin(shop)}/tenants", key_file(shop))
        expect(page.locator("#summary .bad")).to_be_visible()
        assert kinds(shop) == {"ledger"}
        database.start()
        expect(page.locator("#tenants")).to_be_visible()
        expect(page.locator("#summary .good")).to_be_visible()


def test_it_is_red_while_the_ledger_can_be_read_and_not_written(open_shop):
    refusing = "CREATE TRIGGER full BEFORE INSERT ON ledger BEGIN SELECT RAISE(FAIL, 'full'); END"
    with open_shop() as shop, closing(sqlite3.connect(shop.data / "partywall.db")) as store:
        store.execute(refusing)
        assert shop.ask(shop.keys[0]).status_code == 503
        assert kinds(shop) == {"ledger"}
        store.execute("DROP TRIGGER full")
        eventually(lambda: not kinds(shop))


def test_the_last_hours_percentiles_are_at_most_a_twentieth_too_high(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 7200.0)
    traffic = RecentTraffic()
    traffic.count(3600, "finished", 99)  # just too old
    for number in range(1, 101):
        traffic.count(7200 - number, "finished", number / 100)
    traffic.count(7200, "failed", 99)
    hour = traffic.describe()
    assert (hour["requests"], hour["failed"], len(hour["minutes"])) == (101, 1, 60)
    assert 500 <= hour["median_ms"] <= 525
    assert 950 <= hour["p95_ms"] <= 998
    assert [minute["requests"] for minute in hour["minutes"][-4:]] == [0, 40, 60, 1]


def console_of(output):
    return re.search(r"Console at (\S+); sign in with (\w+)", output).groups()


def test_the_lab_has_a_console(tiny_folder):
    with lab("shared-cache", tiny_folder) as server, client(*console_of(server.output())) as http:
        assert "bystander" in http.get("/tenants").text


@pytest.mark.long
def test_a_drill_waits_for_whoever_watches_it(tiny_folder):
    line = [*COMMAND, "drill", "--console", "--fault", "uncleared-buffer", "--model", tiny_folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(line, **pipes) as played, browser_page() as page:

        def until_it_waits():
            assert any("Press Enter" in said for said in played.stdout)

        def go_on():
            print(file=played.stdin)
            until_it_waits()

        address, key = console_of(played.stdout.readline())
        until_it_waits()
        sign_in(page, address, key)
        expect(page.locator("#well")).to_be_visible()
        go_on()
        page.get_by_role("link", name="Go to incident").click()
        expect(page.locator("#exposed summary")).to_have_text(["bystander", "victim"])
        expect(page.locator("#others summary")).to_contain_text("none found a leak")
        assert serious_flaws(page) == []
        go_on()
        act(page, "Restore", said="passed, and is restored")
        assert "probes pass" in played.communicate()[0]
    assert played.returncode == 0


@pytest.mark.parametrize("change", briefly("suspend", "quarantine"))
def test_a_drill_says_so_if_its_cast_is_changed_before_the_leak(tiny_folder, change):
    console = LabConsole.at(0)

    def meddle(text):
        with client(*console_of(str(console))) as http:
            if change == "suspend":
                ok(http.patch("/admin/v1/tenants/victim", json={"suspended": True}))
            else:
                ok(http.post(f"/admin/v1/models/{quote(str(tiny_folder), safe='')}/quarantine"))

    with pytest.raises(SetupError, match="leave them alone"):
        drill(find_fault("shared-cache")(), str(tiny_folder), Audience(print, console, meddle))
