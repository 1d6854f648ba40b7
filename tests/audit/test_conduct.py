"""How the audit treats the endpoint and its user."""

import asyncio
import itertools
import json
import signal
import subprocess
import time

import pytest
from aiohttp import web

from harness.partywall import altered, audit, audit_command, run_audit
from harness.processes import free_port
from tests.support.clients import eventually
from tests.support.proxy import proxy

STRANGER = "Jane Roe, card 4929"


def answering(answer, server, *flags):
    command = audit_command(server, *flags)
    return subprocess.run(**command, input=answer, capture_output=True, check=False)


def cause(server, *flags, **options):
    result = run_audit(server, "--yes", "--json", *flags, **options)
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("answer", ["", "n\n", "\n"])
def test_it_sends_nothing_until_told_to(tiny, answer):
    with proxy(tiny) as watched:
        result = answering(answer, watched, "--max-tokens", 5000)
    assert (result.returncode, watched.seen) == (2, [])
    assert "At most 2,500 requests and 5,000 tokens" in result.stderr


def test_a_plain_verdict_after_a_yes(tiny):
    result = answering("y\n", tiny, "--probes", "errors")
    assert result.returncode == 0
    assert "NO LEAK FOUND." in result.stdout


def test_what_keeps_it_from_running(tiny, tmp_path):
    assert "same key" in cause(tiny, env={"PARTYWALL_KEY_B": f" {tiny.keys[0]}\n"})
    assert "PARTYWALL_KEY_A is not set" in cause(tiny, env={"PARTYWALL_KEY_A": ""})
    assert "refuses the key in PARTYWALL_KEY_B" in cause(tiny, env={"PARTYWALL_KEY_B": "wrong"})
    assert "model_not_found" in cause(tiny, "--model", "other")
    assert "often in /v1" in cause(tiny, "--base-url", tiny.origin)
    assert "connection refused" in cause(tiny, "--base-url", f"http://127.0.0.1:{free_port()}")
    assert "http://" in cause(tiny, "--base-url", f"127.0.0.1:{tiny.port}")
    assert "did you mean residue?" in cause(tiny, "--probes", "residu")
    assert "needs --own-server" in cause(tiny, "--probes", "pressure")
    assert "no folder" in cause(tiny, "--report", tmp_path / "missing/report.html")


def test_a_web_page_is_not_an_endpoint(tiny):
    with proxy(tiny, intercept=lambda *_: web.Response(text="<p>Sign in</p>")) as portal:
        assert "not a completion" in cause(portal)


def test_it_follows_no_redirect_and_no_proxy_variable(tiny):
    with proxy(tiny) as elsewhere:
        moved = {"status": 307, "headers": {"location": f"{elsewhere.base_url}/chat/completions"}}
        with proxy(tiny, intercept=lambda *_: web.Response(**moved)) as redirecting:
            variables = {"http_proxy": elsewhere.origin, "no_proxy": ""}
            *plan, refusal = run_audit(redirecting, "--yes", env=variables).stderr.splitlines()
    assert "redirects" in refusal
    assert "not used unless you pass it as --proxy" in plan[-1]
    assert elsewhere.seen == []


def test_without_own_server_it_stays_below_the_base_url(tiny):
    with proxy(tiny) as watched:
        report = audit(watched, "--probes", "errors,stored,response_cache")
    assert report["requests"] == len(watched.seen)
    assert all(call.path.startswith("/v1/") for call in watched.seen)


@pytest.mark.parametrize(("flag", "most"), [("--max-requests", 30), ("--max-tokens", 9000)])
def test_it_keeps_to_its_budget(tiny, flag, most):
    billed = []
    with proxy(tiny, rewrite=lambda reply: billed.append(reply.get("usage") or {})) as watched:
        report = audit(watched, flag, most)
    tokens = sum(usage.get("total_tokens", 0) for usage in billed)
    assert (report["verdict"], report["tokens"]) == ("inconclusive", tokens)
    assert "budget" in report["summary"]
    assert most / 2 < (tokens if flag == "--max-tokens" else len(watched.seen)) <= most


def test_it_waits_as_told_and_never_repeats_a_timed_request(tiny):
    arrivals = []

    def limit(request, body):
        arrivals.append(time.monotonic())
        if len(arrivals) in (2, 15):
            return web.Response(status=429, headers={"retry-after": "1"})
        return None

    with proxy(tiny, intercept=limit) as limited:
        audit(limited, "--probes", "shared-cache", "--max-requests", 30)
    assert min(arrivals[2] - arrivals[1], arrivals[15] - arrivals[14]) >= 1
    assert [call.body for call in limited.seen].count(limited.seen[14].body) == 1


@pytest.mark.parametrize(
    ("status", "headers", "words"),
    [(500, {}, "could not be cleared"), (429, {"retry-after": "3600"}, "asked for a pause")],
)
def test_an_endpoint_that_breaks_down_is_inconclusive(tiny, status, headers, words):
    count = itertools.count()

    def breaks(request, body):
        return web.Response(status=status, headers=headers) if next(count) > 14 else None

    with proxy(tiny, intercept=breaks) as broken:
        report = audit(broken, "--probes", "residue")
    assert report["verdict"] == "inconclusive"
    assert words in report["summary"]


def test_with_no_control_passed_it_is_inconclusive(tiny):
    report = audit(tiny, "--probes", "stored")
    assert (report["probes"]["stored"]["verdict"], report["verdict"]) == ("skipped", "inconclusive")


def test_ctrl_c_gives_the_report_so_far(tiny, tmp_path):
    async def hang(request, body):
        if body and body.get("store"):
            await asyncio.Event().wait()

    page = tmp_path / "report.html"
    with proxy(tiny, intercept=hang) as slow:
        flags = ["--yes", "--json", "--probes", "errors,stored,length", "--report", page]
        process = subprocess.Popen(**audit_command(slow, *flags), stdout=subprocess.PIPE)
        eventually(lambda: any(call.body and call.body.get("store") for call in slow.seen))
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate(timeout=60)[0])
    assert process.returncode == 3
    assert [p["verdict"] for p in report["probes"]] == ["no_leak_found", *["inconclusive"] * 2]
    assert "interrupted" in page.read_text()


def test_it_shows_no_reply_and_no_key(tiny, tmp_path):
    prompts = []

    def leak(document):
        for choice in document.get("choices", []):
            choice.get("message", {})["content"] = f"{STRANGER} {prompts[-2:]} {STRANGER}"
        document.update(id=STRANGER, model=STRANGER)
        document.get("error", {}).update(message=STRANGER, code=STRANGER)

    page = tmp_path / "report.html"
    with proxy(tiny, intercept=lambda _, body: prompts.append(body), rewrite=leak) as leaky:
        result = run_audit(leaky, "--yes", "--json", "--probes", "errors,residue", "--report", page)
        refusal = cause(leaky, "--model", "other")
    shown = result.stdout + result.stderr + page.read_text() + refusal
    assert result.returncode == 1
    assert json.loads(result.stdout)["probes"][0]["evidence"][0]["canary"] in page.read_text()
    assert [secret for secret in ("Jane", "4929 ", *tiny.keys) if secret in shown] == []


def test_it_runs_without_the_engine(tiny):
    command = audit_command(tiny, "--yes", "--probes", "errors")
    command["args"][:3] = altered("import sys; sys.modules['partywall.engine'] = None")
    assert subprocess.run(**command, capture_output=True, check=False).returncode == 0
