"""`partywall serve`, run as a user would run it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.models import SMALL
from harness.processes import free_port, running
from partywall.store.database import Database
from partywall.store.tenants import Tenants

COMMAND = [sys.executable, "-m", "partywall"]


@contextlib.contextmanager
def tenants_in(data):
    with contextlib.closing(Database(Path(data))) as database:
        yield Tenants(database)


@contextlib.contextmanager
def partywall(model=SMALL, *flags, tenants=("a", "b"), data=None, env=None):
    """With a key for each of `tenants`. A model of None serves what the config lists."""
    with tempfile.TemporaryDirectory() as fresh:
        data, port = data or fresh, free_port()
        with tenants_in(data) as store:
            keys = [store.add(name).secret for name in tenants]
        named = [] if model is None else [model]
        command = [*COMMAND, "serve", *named, "--port", port, "--data", data, *flags]
        with running(command, port, env=env) as server:
            server.model, server.keys, server.data = str(model), keys, Path(data)
            yield server


@contextlib.contextmanager
def lab(fault):
    port = free_port()
    with running([*COMMAND, "lab", fault, "--port", port], port) as server:
        server.model, server.keys = SMALL, re.findall(r"pw_\w+", server.output())
        yield server


def audit_command(server, *flags):
    """The command line and environment that audit a server started here."""
    command = [*COMMAND, "audit", "--base-url", server.base_url, "--model", server.model]
    keys = dict(zip(["PARTYWALL_KEY_A", "PARTYWALL_KEY_B"], server.keys, strict=False))
    return {"args": list(map(str, [*command, *flags])), "env": {**os.environ, **keys}, "text": True}


def audit(server, *flags):
    """The JSON report, with its probes by name."""
    command = audit_command(server, "--yes", "--json", *flags)
    result = subprocess.run(**command, capture_output=True, check=False)
    report = json.loads(result.stdout or "{}")
    status = {"no_leak_found": 0, "leak": 1, "inconclusive": 3}.get(report.get("verdict"))
    if result.returncode != status:
        raise RuntimeError(f"the audit exited with {result.returncode}:\n{result.stderr}")
    return report | {"probes": {probe["name"]: probe for probe in report["probes"]}}
