"""An upstream engine that turns leaky after its admission, watched by the real sentinel."""

import hmac
import json
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import openai
import pytest
from aiohttp import web

from harness.partywall import altered, gateway, partywall, upstream
from tests.support.clients import (
    admin,
    cached_tokens,
    call,
    command,
    eventually,
    fresh_text,
    records,
    refusal,
    sdk,
    user,
)
from tests.support.proxy import hide_cache_counts, proxy
from tests.support.stand_in import CHAT, stand_in


def drop_salt(request, body):
    if body:
        del body["cache_salt"]


@contextmanager
def watched(tiny, tiny_folder):
    def hook(request, body):
        return web.Response(status=503 if len(receiver.seen) == 1 else 204)

    with ExitStack() as stack:
        engine = stack.enter_context(stand_in(tiny))
        receiver = stack.enter_context(proxy(tiny, intercept=hook))
        models = {"<i>leaky": upstream("sglang", engine, tokenizer=tiny_folder)}
        models["sound"] = {"source": tiny_folder, "context": 1024}
        settings = {
            "sentinel": 1,
            "webhook": receiver.origin,
            "tenants": ("acme", "globex", "idle"),
        }
        server = stack.enter_context(gateway(models, key=tiny.keys[0], **settings))
        yield SimpleNamespace(server=server, engine=engine, alerts=receiver.seen)


def test_a_leak_from_detection_to_restoration(tiny, tiny_folder):
    with watched(tiny, tiny_folder) as scene:
        server = scene.server
        flags = scene.server.flags
        records("tenant", "set", "acme", "--contact", "security@acme.example", *flags)
        body = {"messages": user(fresh_text(30)), "max_tokens": 1}
        ids = [call(server, CHAT, body, key).json()["id"] for key in (0, 1)]
        call(server, CHAT, {**body, "model": "sound"}, 2)

        scene.engine.intercept = drop_salt
        eventually(lambda: call(server, CHAT, body).status_code == 503)
        (incident,) = eventually(lambda: records("incident", "list", *flags))
        assert (incident["model"], incident["replica"]) == (server.model, scene.engine.origin)
        assert call(server, CHAT, {**body, "model": "sound"}).status_code == 200

        refused, alert = eventually(lambda: scene.alerts[1:] and scene.alerts[:2])
        assert refused.body == alert.body
        assert alert.body["incident"] == incident["id"]
        time, signature = (
            part.split("=")[1] for part in alert.headers["partywall-signature"].split(",")
        )
        secret = (server.data / "webhook.key").read_bytes().strip()
        assert (
            signature
            == hmac.new(secret, f"{time}.{json.dumps(alert.body)}".encode(), "sha256").hexdigest()
        )

        def exposure():
            return records("incident", "report", incident["id"], *flags)

        eventually(lambda: exposure()["others"]["finished"])
        report = exposure()
        assert {(r["model"], r["verdict"]) for r in report["others"]["results"]} >= {
            ("sound", "no_leak_found")
        }
        acme, globex = report["tenants"]
        assert (acme["contact"], globex["may_have_received"]) == ("security@acme.example", ids[1:])
        assert ids[0] in acme["notice"]
        assert [
            word for word in ("globex", ids[1]) if word in acme["notice"] + report["disclosure"]
        ] == []
        page = command("incident", "report", incident["id"], "--format", "html", *flags).stdout
        assert "&lt;i&gt;leaky" in page
        assert "<i>" not in page

        result = command("model", "restore", server.model, *flags)
        assert (result.returncode, "stays quarantined" in result.stdout) == (1, True)
        scene.engine.intercept = None
        assert records("model", "restore", server.model, *flags)["restored"]
        eventually(
            lambda: call(server, CHAT, {"messages": user("Hi"), "max_tokens": 1}).status_code == 200
        )
        assert cached_tokens(server, body["messages"], 1) == 0, "the salt was not rotated"
        assert records("incident", "show", incident["id"], *flags)["state"] == "closed"
        assert records("ledger", "verify", *flags)["intact"]


@pytest.mark.long
def test_a_sentinel_that_cannot_see_says_so_and_quarantines_nothing(tiny, tiny_folder):
    with watched(tiny, tiny_folder) as scene:
        scene.engine.rewrite = hide_cache_counts
        eventually(lambda: "sentinel.blind" in [alert.body["type"] for alert in scene.alerts])
        assert records("incident", "list", *scene.server.flags) == []


def test_a_quarantine_ends_streams_and_survives_a_restart(tiny_folder, tmp_path):
    flags = ["--context", 8192]
    data = ["--data", tmp_path]
    # At its own pace the tiny model could pass the limit on unread tokens before the quarantine.
    paced = altered(
        "import time\nfrom partywall.engine.cpu_backend import CpuBackend\n"
        "CpuBackend.run = lambda *all, run=CpuBackend.run: (time.sleep(0.02), run(*all))[1]"
    )
    with partywall(tiny_folder, *flags, data=tmp_path, command=paced) as server:
        assert "not quarantined" in refusal("model", "restore", server.model, *data)
        endless = {"max_tokens": 8000, "n": 2, "extra_body": {"ignore_eos": True}}
        stream = sdk(server).completions.create(
            model=server.model, prompt="a", stream=True, **endless
        )
        records("model", "quarantine", server.model, *data)
        with pytest.raises(openai.APIError, match="serving"):
            list(stream)
        eventually(lambda: 'class="key' not in admin(server, "/state").text)
    with partywall(tiny_folder, *flags, data=tmp_path, tenants=()) as restarted:
        assert (
            call(restarted, "/v1/completions", {"prompt": "a"}, server.keys[0]).status_code == 503
        )


def test_the_admin_port_needs_its_own_key(tiny):
    for path in ("/", "/metrics", "/state"):
        assert [admin(tiny, path, key=key).status_code for key in (None, tiny.keys[0])] == [401] * 2
        assert call(tiny, path).status_code == 404
    forged = admin(tiny, "/quarantine", method="POST", params={"model": tiny.model})
    assert forged.status_code == 403
