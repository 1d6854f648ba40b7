"""A stream that has nothing to say sends comments, so that no proxy ends it."""

import json
import threading

import httpx2
import pytest

from partywall.api import verify
from partywall.gateway import response_writer
from tests.support.clients import PLAIN_HTTP, call, events_in, user
from tests.support.inside import served_in_process

REQUESTS = {
    "/v1/chat/completions": {"messages": user("Hi"), "max_tokens": 3, "ignore_eos": True},
    "/v1/messages": {"messages": user("Hi"), "max_tokens": 3},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 3},
}


@pytest.fixture(scope="module", params=[0, "hold"])
def server(request, tiny_folder, tmp_path_factory):
    """Its engine takes a step only while `may_run` is set."""
    data = tmp_path_factory.mktemp("data")
    with served_in_process(tiny_folder, data, replay=request.param) as running:
        running.may_run = threading.Event()
        running.step = running.backend.run

        def waiting(*arguments):
            assert running.may_run.wait(60)
            return running.step(*arguments)

        running.backend.run = waiting
        yield running


def after_two_comments(server, path, request):
    server.may_run.clear()
    key = {"authorization": f"Bearer {server.keys[0]}"}
    url = server.origin + path
    with httpx2.stream(
        "POST", url, content=json.dumps(request), headers=key, **PLAIN_HTTP
    ) as reply:
        lines = reply.iter_lines()
        first = [next(lines) for _ in range(4)]
        server.may_run.set()
        assert (reply.status_code, first) == (200, [": keep-alive", ""] * 2)
        return "\n".join([*first, *lines])


@pytest.mark.parametrize("path", REQUESTS)
def test_comments_come_before_the_first_token_and_spoil_no_receipt(server, monkeypatch, path):
    assert response_writer.SECONDS_OF_SILENCE <= 15
    monkeypatch.setattr(response_writer, "SECONDS_OF_SILENCE", 0.01)
    request = {"model": server.model, "stream": True, **REQUESTS[path]}
    assert verify(request, after_two_comments(server, path, request))["match"]


def test_a_failure_after_a_comment_ends_the_stream_with_its_error(server, monkeypatch):
    monkeypatch.setattr(response_writer, "SECONDS_OF_SILENCE", 0.01)
    monkeypatch.setattr(server, "step", lambda *_: 1 / 0)
    request = {"model": server.model, "stream": True, "prompt": "Hi"}
    text = after_two_comments(server, "/v1/completions", request)
    assert [event["error"]["code"] for event in events_in(text)] == ["engine_error"]
    assert "[DONE]" not in text


def test_a_reply_that_is_not_streamed_has_none(server, monkeypatch):
    monkeypatch.setattr(response_writer, "SECONDS_OF_SILENCE", 0)
    server.may_run.set()
    assert call(server, "/v1/completions", {"prompt": "Hi"}).json()["choices"]
