"""Clients that are silent, slow or greedy."""

import asyncio
import json
import re
import select
import signal
import socket
import threading
from contextlib import ExitStack, suppress

import pytest

from harness.partywall import altered, gateway
from partywall.runtimes.tenant_executor import TenantExecutor
from tests.support.clients import call, eventually, metric

TEXT = "/v1/completions"
PRINTS_EACH_TURNS_CONNECTIONS = """
from partywall.gateway.connections import _Watched
turn = []
def end_turn():
    print(len(turn), "accepted", flush=True)
    turn.clear()
def connection_made(self, transport, sound=_Watched.connection_made):
    sound(self, transport)
    if not turn:
        self.loop.call_soon(end_turn)
    turn.append(self)
_Watched.connection_made = connection_made
"""


@pytest.fixture(scope="module")
def server(tiny_folder):
    with gateway({"tiny": {"source": tiny_folder}}, "--threads", 1, client_timeout=1) as running:
        yield running


def head(server, length):
    lines = f"POST {TEXT} HTTP/1.1\r\nAuthorization: Bearer {server.keys[0]}\r\n"
    return f"{lines}Content-Length: {length}\r\n\r\n".encode()


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def until_closed(connection, trickle=b""):
    received = b""
    connection.settimeout(0.1)
    for _ in range(300):
        try:
            with suppress(TimeoutError):
                connection.send(trickle)
                if not (piece := connection.recv(65536)):
                    return received
                received += piece
        except ConnectionError:
            return received
    raise AssertionError("the connection was never closed")


@pytest.mark.parametrize("trickle", [b"", b"a"])
@pytest.mark.parametrize("start", [b"", b"GET /health HTTP/1.1\r\n\r\n"])
def test_a_head_that_never_ends(server, start, trickle):
    with connect(server) as connection:
        connection.sendall(start + b"GET /" * bool(start or trickle))
        assert until_closed(connection, trickle).count(b"HTTP/1.1") == bool(start)


@pytest.mark.parametrize("trickle", [b"", b" "])
def test_a_body_that_never_ends(server, trickle):
    with connect(server) as connection:
        connection.sendall(head(server, 10_000))
        assert b"408" in until_closed(connection, trickle)


def test_a_head_that_is_too_large(server):
    with connect(server) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: " + b"a" * 70_000)
        body = until_closed(connection).partition(b"\r\n\r\n")[2]
    assert "larger than 64 KB" in json.loads(body)["error"]["message"]


def test_a_head_is_not_kept_waiting_for_a_body(server):
    body = json.dumps({"model": "other", "prompt": "a"}).encode()
    with connect(server) as connection:
        connection.sendall(b"HEAD /health HTTP/1.1\r\n\r\n")
        assert connection.recv(65536).startswith(b"HTTP/1.1 200 ")
        connection.sendall(head(server, len(body))[:-2] + b"Expect: 100-continue\r\n\r\n")
        assert connection.recv(65536) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body + b"HEAD /health HTTP/1.1\r\nConnection: close\r\n\r\n")
        received = until_closed(connection)
    assert re.fullmatch(rb"(?s)HTTP/1.1 404 .*model_not_found.*}HTTP/1.1 200 .*\n\r\n", received)


def test_a_stream_that_nobody_reads_is_ended(server):
    body = {"model": "tiny", "prompt": "a", "stream": True, "max_tokens": 8000, "n": 64}
    data = json.dumps(body | {"ignore_eos": True}).encode()
    with connect(server) as connection:
        connection.sendall(head(server, len(data)) + data)
        # It is cancelled by the timeout, unless its unread tokens have reached their limit by then.
        eventually(lambda: metric(server, "partywall_requests_total"), patience=120)
        assert metric(server, "partywall_requests_total", outcome="finished") == 0


def test_a_crowd_is_accepted_in_a_few_turns_of_the_loop(tiny_folder):
    def turns():
        return [int(count) for count in re.findall(r"(\d+) accepted", server.output())]

    command = altered(PRINTS_EACH_TURNS_CONNECTIONS)
    with gateway({"tiny": {"source": tiny_folder}}, command=command) as server, ExitStack() as held:
        server.process.send_signal(signal.SIGSTOP)
        try:
            for _ in range(100):
                held.enter_context(connect(server))
        finally:
            server.process.send_signal(signal.SIGCONT)
        eventually(lambda: sum(turns()) >= 100)
        assert max(turns()) >= 16


def test_one_tenants_bodies_cannot_fill_the_memory(tiny_folder):
    size = 8 * 2**20
    with gateway({"tiny": {"source": tiny_folder}}) as server, ExitStack() as stack:
        stalled = set()

        def is_full():
            # The call below can take the room that a body still needs, and so get that refused.
            stalled.difference_update(select.select(stalled, [], [], 0)[0])
            while len(stalled) < 32:
                stalled.add(connection := stack.enter_context(connect(server)))
                connection.sendall(head(server, size) + b" " * (size - 1))
            return call(server, TEXT, {"prompt": "a" * 99}).status_code == 429

        eventually(is_full)
        assert call(server, TEXT, {"prompt": "a" * 99}, key=1).status_code == 200
        stack.close()
        eventually(lambda: call(server, TEXT, {"prompt": "a" * 99}).status_code == 200)


def test_slow_work_that_is_abandoned_still_holds_up_only_its_own_tenant():
    release = threading.Event()
    begun = []

    async def scene():
        executor = TenantExecutor(share=1)
        for _ in range(40):
            stuck = asyncio.create_task(
                executor.run("a", lambda: (begun.append(1), release.wait()))
            )
            await asyncio.sleep(0.002)
            stuck.cancel()
        try:
            return await asyncio.wait_for(executor.run("b", lambda: len(begun)), 30)
        finally:
            release.set()
            await executor.run("a", list)

    assert asyncio.run(scene()) == 1
