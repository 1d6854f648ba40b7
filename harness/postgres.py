"""A throwaway PostgreSQL server, its streaming standby, and PgBouncer."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import psycopg

from harness.processes import free_port

# They refuse to run as root.
_USER = "nobody" if os.geteuid() == 0 else None


def url_of(*servers):
    hosts = ",".join(f"127.0.0.1:{server.port}" for server in servers)
    return f"postgresql://partywall:hunter2@{hosts}/postgres"


def _wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.02)


class Postgres:
    def __init__(self, folder, primary=None):
        self._folder = Path(folder)
        self.port = free_port()
        self.url = url_of(self)
        if _USER:
            shutil.chown(folder, _USER)
        options = ["--username", "partywall", "--no-sync"]
        if primary:
            source = ["--host", "127.0.0.1", "--port", str(primary.port), "--checkpoint", "fast"]
            self._run("pg_basebackup", *options, *source, "--write-recovery-conf")
        else:
            self._run("initdb", *options, "--auth", "trust", "-E", "UTF8")

    def _run(self, name, *arguments, check=True):
        program = shutil.which(name) or max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
        command = [program, "--pgdata", self._folder / "data", *arguments]
        subprocess.run(command, user=_USER, cwd=self._folder, capture_output=True, check=check)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self._folder}"
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log", "--options", options)

    @property
    def pid(self):
        return int((self._folder / "data/postmaster.pid").read_text().split()[0])

    def stop(self):
        """As in a crash."""
        self._run("pg_ctl", "stop", "--mode", "immediate", check=False)

    def promote(self):
        self._run("pg_ctl", "promote", "--wait")

    def sql(self, statement, *values):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return None if cursor.description is None else cursor.fetchall()

    def set(self, name, value):
        """For sessions that are open, too."""
        self.sql(f"ALTER SYSTEM SET {name} = '{value}'")
        self.sql("SELECT pg_reload_conf()")
        _wait_until(lambda: self.sql(f"SHOW {name}") == [(value,)])

    @contextlib.contextmanager
    def frozen(self):
        """Its kernel still takes connections, and acknowledges what is sent."""
        (first := psutil.Process(self.pid)).suspend()
        processes = [first, *first.children()]
        try:
            _signal_each(processes, signal.SIGSTOP)
            yield
        finally:
            _signal_each(processes, signal.SIGCONT)


def _signal_each(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def postgres(primary=None):
    with tempfile.TemporaryDirectory() as folder:
        (server := Postgres(folder, primary)).start()
        try:
            yield server
        finally:
            server.stop()


@contextlib.contextmanager
def standby_of(primary, *, synchronous):
    with postgres(primary) as standby:
        if synchronous:
            primary.set("synchronous_standby_names", "*")
        wanted = [("streaming", "sync" if synchronous else "async")]
        states = "SELECT state, sync_state FROM pg_stat_replication"
        _wait_until(lambda: primary.sql(states) == wanted)
        yield standby


class PgBouncer:
    """In transaction mode, as docs/database.md has it. Transactions take connections in turn."""

    def __init__(self, folder, server):
        self.port = free_port()
        self.url = url_of(self)
        self.config = Path(folder, "pgbouncer.ini")
        Path(folder, "users").write_text('"partywall" "hunter2"\n')
        self.point_at(server)

    def point_at(self, server):
        self.config.write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {self.config.parent}/users\n"
            "pool_mode = transaction\ndefault_pool_size = 6\nserver_round_robin = 1\n"
            "server_connect_timeout = 2\nserver_login_retry = 1\n"
        )

    def switch_to(self, server):
        self.point_at(server)
        self.process.send_signal(signal.SIGHUP)

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextlib.contextmanager
def pgbouncer(server):
    with tempfile.TemporaryDirectory() as folder:
        if _USER:
            shutil.chown(folder, _USER)
        pooler = PgBouncer(folder, server)
        command = [shutil.which("pgbouncer") or "/usr/sbin/pgbouncer", "--quiet", pooler.config]
        with subprocess.Popen(command, user=_USER, cwd=folder) as pooler.process:
            try:
                _wait_until(pooler.listens)
                yield pooler
            finally:
                pooler.process.kill()
