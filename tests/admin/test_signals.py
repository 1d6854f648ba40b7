"""Metrics, the rules and the dashboard that read them, the access log, and alerts."""

import base64
import json
import re
import subprocess

import pytest
from aiohttp import web
from standardwebhooks import Webhook

from harness.installing import installed
from tests.support.admin_port import alerts_of, ok, with_clients
from tests.support.clients import admin, eventually, key_file, metric
from tests.support.engine import ROOT
from tests.support.proxy import proxy
from tests.support.stand_in import behind_a_gateway

RULES = ROOT / "monitoring/alerts.yml"
DASHBOARD = json.loads((ROOT / "monitoring/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def promtool(*arguments, text=None):
    line = [installed("promtool") / "promtool", *arguments]
    result = subprocess.run(line, input=text, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_the_metrics_the_rules_and_the_dashboard(shop, tmp_path):
    shop.ask(shop.keys[0], stream=True)
    metrics = admin(shop, "/metrics").text
    promtool("check", "metrics", text=metrics)
    queries = (re.sub(r"\$__\w+", "5m", query) for query in QUERIES)
    rules = [{"record": f"panel{n}", "expr": query} for n, query in enumerate(queries)]
    (panels := tmp_path / "panels.yml").write_text(
        json.dumps({"groups": [{"name": "x", "rules": rules}]})
    )
    promtool("check", "rules", RULES, panels)
    promtool("test", "rules", ROOT / "tests/admin/alerts_test.yml")
    used = re.findall(r"\b(?:partywall|gen_ai_server)_\w+", RULES.read_text() + str(QUERIES))
    families = {re.sub("_(bucket|count)$", "", name) for name in used}
    assert families - set(re.findall(r"# TYPE (\w+)", metrics)) == set()


def test_a_request_is_timed_and_counted_by_its_status(shop):
    def counts():
        model = {"gen_ai_request_model": "=free", "gen_ai_operation_name": "text_completion"}
        timed = ["time_to_first_token", "time_per_output_token", "request_duration"]
        names = [*(f"gen_ai_server_{one}" for one in timed), "partywall_queue_time"]
        return [
            *(metric(shop, f"{name}_seconds_count", **model) for name in names),
            *(metric(shop, "partywall_responses_total", status=s) for s in ("200", "400", "401")),
            metric(shop, "partywall_in_flight"),
        ]

    before = counts()
    ok(shop.ask(shop.keys[0], model="=free", max_tokens=5))
    ok(shop.ask(shop.keys[0], model="=free", max_tokens=1))
    shop.ask(shop.keys[0], "a" * 9000, model="=free")
    shop.ask("pw_0")
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [
        2,
        1,
        3,
        2,
        2,
        1,
        1,
        0,
    ]
    queue, first, whole = (
        metric(shop, f"{name}_seconds_sum", gen_ai_request_model="=free")
        for name in (
            "partywall_queue_time",
            "gen_ai_server_time_to_first_token",
            "gen_ai_server_request_duration",
        )
    )
    assert 0 < queue < first < whole


def test_the_access_log_has_a_line_for_each_request_and_nothing_that_was_written(shop):
    tenant = shop.new_tenant("logged")
    key = tenant["key"]
    reply = ok(shop.ask(key, "CANARY"))
    shop.ask(key, model="CANARY")
    shop.get(key, "/v1/models/CANARY", CANARY="CANARY")
    shop.get("CANARY", "/CANARY")
    shop.admin.delete(f"/keys/{key}CANARY")

    def last_lines():
        lines = (json.loads(one) for one in shop.output().splitlines() if "partywall.access" in one)
        return list(lines)[-5:]

    eventually(lambda: last_lines()[-1]["method"] == "DELETE")
    first, *others = last_lines()
    assert first | {"time": 0, "ms": 0} == {
        "time": 0,
        "level": "INFO",
        "logger": "partywall.access",
        "message": "access",
        "ms": 0,
        "port": "api",
        "client": "127.0.0.1",
        "method": "POST",
        "route": "/v1/completions",
        "status": 200,
        "id": reply["id"],
        "tenant": "logged",
        "key_id": tenant["key_id"],
        "model": shop.model,
        "outcome": "finished",
        "error": None,
        "prompt_tokens": reply["usage"]["prompt_tokens"],
        "completion_tokens": 2,
    }
    routes = ["/v1/completions", "/v1/models/{model}", None, "/admin/v1/keys/{id}"]
    assert [(one["route"], one["status"]) for one in others] == [(one, 404) for one in routes]
    assert (others[0]["error"], others[-1]["by"]) == ("model_not_found", "admin.key")
    assert [word for word in ("CANARY", key) if word in shop.output()] == []


def test_an_alert_verifies_under_standard_webhooks(open_shop):
    with open_shop(access_log=False) as shop:
        ok(shop.admin.post("/models/=free/quarantine"))
        (alert,) = eventually(lambda: alerts_of(shop, "model.quarantined", model="=free"))
        secret = "whsec_" + base64.b64encode(key_file(shop, "webhook").encode()).decode()
        assert "partywall.access" not in shop.output()
    assert Webhook(secret).verify(json.dumps(alert.body), dict(alert.headers)) == alert.body
    assert alert.headers["webhook-id"] == alert.body["id"]


@pytest.mark.long
def test_a_replica_that_is_down_is_alerted_and_so_is_its_return(tiny, tiny_folder):
    with (
        proxy(tiny, intercept=lambda *_: web.Response(status=204)) as hook,
        behind_a_gateway(tiny, tiny_folder, webhook=hook.origin) as scene,
        with_clients(scene.server) as server,
    ):
        server.alerts = hook.seen
        assert metric(server, "partywall_replica_up") == 1
        describe = scene.engine.describe
        scene.engine.intercept = scene.engine.describe = lambda *_: web.Response(status=503)
        eventually(lambda: alerts_of(server, "replica.down", replica=scene.engine.origin))
        assert metric(server, "partywall_replica_up") == 0
        scene.engine.intercept = None
        scene.engine.describe = describe
        eventually(lambda: alerts_of(server, "replica.up"))
    assert [alert.body["type"] for alert in hook.seen] == ["replica.down", "replica.up"]
