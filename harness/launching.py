"""Starts a process. A brief test run forks Partywall's from one that has done their imports.

The tests start hundreds, and importing is most of each one's work. A long run and the benchmarks
always start a new interpreter.
"""

import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

COMMAND = [sys.executable, "-m", "partywall"]
may_fork = False  # tests/conftest.py sets it

# Not NumPy or huggingface_hub, which read their settings from the environment as they are imported.
_IMPORTED = ["partywall.cli.main", "partywall.admin.clients", "partywall.audit.runner"]
_IMPORTED += ["filelock", "httpx2", "jinja2", "prometheus_client", "uvicorn", "yaml", __name__]
# A process that is given other values of these needs its own imports.
_READ_ONCE = {name: os.environ.get(name) for name in ("PYTHONPATH", "SSL_CERT_FILE")}

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(_IMPORTED)
# Starting one process polls the others, and an exit status can be read only once.
_polling = threading.Lock()


def _run_partywall(arguments, env, cwd, outputs):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in enumerate(outputs, 1):
        with path.open("a") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv[1:] = arguments
    runpy.run_module("partywall", run_name="__main__")


class _Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, args, env, cwd, outputs):
        self.args = args
        for path in outputs:
            path.touch()  # for a reader that comes before the process does
        job = (args[len(COMMAND) :], env, cwd or Path.cwd(), outputs)
        self._process = _forks.Process(target=_run_partywall, args=job)
        with _polling:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _polling:
            return self._process.exitcode

    def wait(self, timeout=None):
        if not multiprocessing.connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def launch(args, stdout, stderr, *, env=None, cwd=None):
    """In a process group of its own. It appends to the two files, and `env` adds to ours."""
    args = list(map(str, args))
    env = {**os.environ, **(env or {})}
    imports_alike = all(env.get(name) == value for name, value in _READ_ONCE.items())
    if may_fork and imports_alike and args[: len(COMMAND)] == COMMAND:
        return _Forked(args, env, cwd, [stdout, stderr])
    with stdout.open("a") as out, stderr.open("a") as err:
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
        return subprocess.Popen(args, env=env, cwd=cwd, start_new_session=True, **streams)


def completed(args, *, env=None, cwd=None):
    """Runs it to its end, and gives its status and its output as text."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = launch(args, *outputs, env=env, cwd=cwd)
        try:
            status = process.wait(3600)
        finally:
            process.kill()
        return subprocess.CompletedProcess(args, status, *(path.read_text() for path in outputs))
