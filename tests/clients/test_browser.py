"""A page in Chromium that calls the API from another origin."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.admin_port import with_clients
from tests.support.browser import browser_page
from tests.support.clients import admin, admin_origin, call, events_in, key_file, user
from tests.support.inside import served_in_process

CHAT = "/v1/chat/completions"
HI = {"model": "tiny", "messages": user("Hi"), "max_tokens": 5, "seed": 1}
# A page is told nothing of a response that it may not read.
BLOCKED = "TypeError"
FETCH = """async ([url, headers, body]) => {
    try {
        const post = body && {method: "POST", body: JSON.stringify(body)};
        const reply = await fetch(url, {headers, ...post});
        let text = "";
        for await (const piece of reply.body.pipeThrough(new TextDecoderStream())) text += piece;
        return {status: reply.status, headers: Object.fromEntries(reply.headers), text};
    } catch (error) {
        return error.name;
    }
}"""


class BlankPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()


@contextmanager
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), BlankPage) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def page():
    with site() as origin, browser_page() as page:
        page.goto(origin)
        yield page


@pytest.fixture(scope="module")
def usual(tiny_folder, tmp_path_factory):
    with served_in_process(tiny_folder, tmp_path_factory.mktemp("data")) as server:
        yield server


def bearer(key):
    return {"authorization": f"Bearer {key}", "content-type": "application/json"}


def fetch(page, url, headers, body=None):
    return page.evaluate(FETCH, [url, headers, body])


def test_a_page_reads_a_stream_and_its_headers(page, usual):
    reply = fetch(
        page, usual.origin + CHAT, bearer(usual.keys[0]), HI | {"stream": True, "store": True}
    )
    events = events_in(reply["text"])
    said = "".join(event["choices"][0]["delta"].get("content", "") for event in events)
    assert said == call(usual, CHAT, HI).json()["choices"][0]["message"]["content"] != ""
    assert reply["headers"]["x-request-id"] == events[0]["id"]
    assert reply["headers"]["partywall-ignored"] == "store"


def test_it_may_send_the_headers_of_anthropic_s_sdk(page, usual):
    headers = {"x-api-key": usual.keys[0], "content-type": "application/json"}
    headers |= {
        "anthropic-version": "2023-06-01",
        "anthropic-dangerous-direct-browser-access": "true",
    }
    reply = fetch(page, f"{usual.origin}/v1/messages", headers, HI)
    assert (reply["status"], reply["headers"]["request-id"][:4]) == (200, "msg_")


def test_it_reads_errors_and_limits(page, usual):
    wrong = fetch(page, usual.origin + CHAT, bearer("pw_wrong"), HI)
    assert (wrong["status"], "authentication_error" in wrong["text"]) == (401, True)
    with with_clients(usual):
        key = usual.new_tenant("slow", requests_per_minute=1)["key"]
    first, second = (fetch(page, usual.origin + CHAT, bearer(key), HI) for _ in range(2))
    assert first["headers"]["x-ratelimit-limit-requests"] == "1"
    assert (second["status"], "rate_limit_error" in second["text"]) == (429, True)
    assert int(second["headers"]["retry-after"]) > 0


def test_the_admin_port_is_closed_to_it(page, usual):
    for path in ("/admin/v1/tenants", "/metrics"):
        assert admin(usual, path).status_code == 200
        for headers in ({}, bearer(key_file(usual))):
            assert fetch(page, admin_origin(usual) + path, headers) == BLOCKED


def test_cors_origins_narrows_who_may_call(page, tiny_folder, tmp_path):
    with (
        site() as allowed,
        served_in_process(tiny_folder, tmp_path, gateway={"cors_origins": [allowed]}) as server,
    ):
        request = (server.origin + CHAT, bearer(server.keys[0]), HI)
        assert fetch(page, *request) == fetch(page, f"{server.origin}/health", {}) == BLOCKED
        page.goto(allowed)
        assert fetch(page, *request)["status"] == 200
        assert fetch(page, f"{admin_origin(server)}/metrics", bearer(key_file(server))) == BLOCKED
