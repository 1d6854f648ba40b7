"""Callers that leave, and an engine that fails."""

import itertools
import json
import socket
import threading
import time

import openai
import pytest

from partywall.isolation.violations import IsolationError
from tests.support.clients import call, eventually, sdk
from tests.support.inside import served_in_process

TEXT = "/v1/completions"
ENDLESS = {"prompt": "a secret tale", "max_tokens": 8000, "ignore_eos": True}


@pytest.fixture
def server(tiny_folder, tmp_path):
    with served_in_process(tiny_folder, tmp_path) as running:
        yield running


def intercept_steps(server, before_step):
    count = itertools.count()
    run = server.backend.run
    server.backend.run = lambda *arguments: (before_step(next(count)), run(*arguments))[1]


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_when_the_caller_leaves(server, stream):
    steps = []
    begun = threading.Event()
    # Slowed to the pace of a real model.
    intercept_steps(server, lambda step: (steps.append(step), begun.set(), time.sleep(0.02)))
    body = json.dumps({**ENDLESS, "model": "tiny", "stream": stream, "n": 2})
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"POST {TEXT} HTTP/1.1\r\nAuthorization: Bearer {server.keys[0]}\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        assert begun.wait(60)
    eventually(lambda: server.scheduler.idle)
    assert len(steps) < 100
    assert server.scheduler.pool.accounts.leased_beyond_reserve("a") == 0


def test_a_refused_request_takes_no_page(server):
    assert call(server, TEXT, {"prompt": ["fits", "a" * 9000]}).status_code == 400
    memory = server.scheduler.pool.memory
    assert not memory.owners.any()
    assert not memory.incarnations.any()


def failing_at(wanted, error):
    def fail(step):
        if step == wanted:
            raise error

    return fail


def test_a_failed_step_ends_its_stream_with_an_error_and_quotes_nothing(server, caplog):
    intercept_steps(server, failing_at(30, MemoryError("a secret tale")))
    stream = sdk(server).completions.create(
        model="tiny", prompt="a", stream=True, extra_body=ENDLESS
    )
    with pytest.raises(openai.APIError, match="Send it again"):
        list(stream)
    assert "MemoryError" in caplog.text
    assert "secret" not in caplog.text
    assert call(server, TEXT, {"prompt": "a"}).status_code == 200


def test_after_a_violation_the_model_serves_nobody(server):
    intercept_steps(server, failing_at(3, IsolationError("ownership")))
    assert call(server, TEXT, ENDLESS).status_code == 503
    assert call(server, TEXT, {"prompt": "a"}, key=1).json()["error"]["code"] == "model_unavailable"
    assert call(server, "/ready").status_code == 503
    (incident,) = eventually(server.instance.admin.incidents)
    assert incident["detector"] == "violation"
