"""A benchmark's turns are fair: what one server leaves for later does not slow another."""

import sys
from contextlib import ExitStack

import psutil

from benchmarks.contenders import LLAMACPP, OURS
from benchmarks.turns import turn_about
from harness.processes import answers, free_port, running
from tests.support.clients import eventually

# Partywall's own replays are random, and on a tiny model too short to be caught at.
WORKS_ON_AFTER_A_REPLY = """
import http.server, sys, time

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        if self.path == "/load":
            until = time.process_time() + 1
            while time.process_time() < until:
                pass
            print("finished", flush=True)

http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def test_partywall_has_finished_and_is_paused_in_a_peers_turn():
    with ExitStack() as stack:
        ours, peer = (
            stack.enter_context(running([sys.executable, "-c", WORKS_ON_AFTER_A_REPLY, port], port))
            for port in (free_port(), free_port())
        )

        def warm_up(server):
            if server is ours:
                assert answers(f"{ours.origin}/load")
            else:
                assert "finished" in ours.output()
                process = psutil.Process(ours.process.pid)
                eventually(lambda: process.status() == psutil.STATUS_STOPPED)

        speeds = turn_about({OURS: [ours], LLAMACPP: [peer]}, lambda _: 1, 1, warm_up)
        assert speeds == [{OURS: 1, LLAMACPP: 1}]
        assert all(answers(server.origin) for server in (ours, peer))
