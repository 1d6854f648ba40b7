"""A throwaway PostgreSQL server."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness.processes import free_port

# It refuses to run as root.
_USER = "nobody" if os.geteuid() == 0 else None


class Postgres:
    def __init__(self, folder):
        self._folder = Path(folder)
        self._port = free_port()
        self.url = f"postgresql://partywall:hunter2@127.0.0.1:{self._port}/postgres"
        if _USER:
            shutil.chown(folder, _USER)
        self._run("initdb", "--username", "partywall", "--auth", "trust", "--no-sync", "-E", "UTF8")

    def _run(self, name, *arguments, check=True):
        program = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
        command = [program, "--pgdata", self._folder / "data", *arguments]
        subprocess.run(command, user=_USER, cwd=self._folder, capture_output=True, check=check)

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder}"
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log", "--options", options)

    @property
    def pid(self):
        return int((self._folder / "data/postmaster.pid").read_text().split()[0])

    def stop(self):
        self._run("pg_ctl", "stop", "--mode", "immediate", check=False)


@contextlib.contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        (server := Postgres(folder)).start()
        try:
            yield server
        finally:
            server.stop()
