"""A server in a process of its own."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

from harness.launching import launch

_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    """It is left in TIME_WAIT, so that for a minute the kernel picks it for nobody else."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(address := listener.getsockname()),
    ):
        listener.accept()[0].close()
    return address[1]


def answers(url):
    try:
        with _NO_PROXY.open(url, timeout=10):
            return True
    except OSError:
        return False


@dataclass
class Running:
    process: subprocess.Popen
    port: int
    log: Path
    model: str = ""
    keys: list = field(default_factory=list)
    seconds_to_start: float = 0

    @property
    def origin(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def base_url(self):
        return f"{self.origin}/v1"

    def output(self):
        return self.log.read_text(errors="replace")


@contextlib.contextmanager
def running(command, port, *, env=None, cwd=None, ready="/health", patience=600):
    """Starts in an empty folder unless given one, and ends the whole process group on leaving."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        process = launch(command, log, log, env=env, cwd=cwd or folder)
        server = Running(process, port, log)
        try:
            deadline = (began := time.monotonic()) + patience
            while not answers(server.origin + ready):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{server.output()[-4000:]}")
                time.sleep(0.05)
            server.seconds_to_start = time.monotonic() - began
            try:
                yield server
            except Exception as error:
                if said := [line for line in server.output().splitlines() if "ERROR" in line]:
                    error.add_note("\n".join([f"{command[0]} logged:", *said[:80]]))
                raise
        finally:
            process.kill()  # which may not have made its group yet
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
