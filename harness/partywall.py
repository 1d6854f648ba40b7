"""`partywall serve`, run as a user would run it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from harness.launching import COMMAND, completed
from harness.models import SMALL
from harness.processes import free_port, running
from partywall.store.store import open_store

# Beside another of xdist's workers, an engine's threads would spin, waiting for each other.
SHARES_THE_CORES = "PYTEST_XDIST_WORKER" in os.environ


def altered(code):
    """The command, with some Python that runs first."""
    return [sys.executable, "-c", f"{code}\nimport partywall.__main__"]


@contextlib.contextmanager
def tenants_in(data, database=None):
    with open_store(Path(data), database) as store:
        yield store.tenants


def _add_tenants(names, command, data, config=None, database=None):
    if not names:
        return []
    if command[0] == sys.executable:
        with tenants_in(data, database) as store:
            return [store.add(name).secret for name in names]
    # An earlier build would refuse a store that this one had migrated.
    flags = ["--json", "--data", data, *(["--config", config] if config else [])]
    lines = (subprocess.check_output([*command, "tenant", "add", name, *flags]) for name in names)
    return [json.loads(line)["key"] for line in lines]


@contextlib.contextmanager
def partywall(model=SMALL, *flags, tenants=("a", "b"), data=None, env=None, command=COMMAND):
    """With a key for each of `tenants`. A model of None serves what the config lists.

    `command` can be another build's, or come from `altered`.
    """
    with tempfile.TemporaryDirectory() as fresh:
        data = data or fresh
        port = free_port()
        keys = _add_tenants(tenants, command, data)
        named = [] if model is None else [model]
        threads = ["--threads", 1] if SHARES_THE_CORES and "--threads" not in flags else []
        line = [*command, "serve", *named, "--port", port, "--data", data, *threads, *flags]
        with running(line, port, env=env) as server:
            server.model = str(model)
            server.keys = keys
            server.data = Path(data)
            yield server


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {as_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return json.dumps(value, default=str)


def upstream(runtime, *engines, **settings):
    """A model's table, for engines that were started here."""
    urls = [engine.origin for engine in engines]
    return {"runtime": runtime, "urls": urls, "api_key_env": "ENGINE_KEY", **settings}


def config_text(models, **settings):
    # Unless a test wants it, the sentinel's requests would only get in the way.
    settings = {"sentinel": 0, **settings, "models": models}
    return "".join(f"{key} = {as_toml(value)}\n" for key, value in settings.items())


@contextlib.contextmanager
def gateway(models, *flags, key="key-of-a", tenants=("a", "b"), command=COMMAND, **settings):
    """From a config file, which is `.config`. `.flags` lead a command to the same store."""
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "partywall.toml")
        config.write_text(config_text(models, **settings))
        data = Path(folder, "data")
        env = {"ENGINE_KEY": key}
        keys = _add_tenants(tenants, command, data, config, settings.get("database"))
        with partywall(
            None, "--config", config, *flags, tenants=(), data=data, env=env, command=command
        ) as server:
            server.model = next(iter(models))
            server.keys = keys
            server.config = config
            server.flags = ["--data", data, "--config", config]
            yield server


@contextlib.contextmanager
def lab(fault, model=SMALL):
    port = free_port()
    with running([*COMMAND, "lab", fault, "--model", model, "--port", port], port) as server:
        server.model = str(model)
        server.keys = re.findall(r"pw_\w+", server.output())
        yield server


def audit_command(server, *flags):
    """The command line and environment that audit a server started here."""
    command = [*COMMAND, "audit", "--base-url", server.base_url, "--model", server.model]
    keys = dict(zip(["PARTYWALL_KEY_A", "PARTYWALL_KEY_B"], server.keys, strict=False))
    return {"args": list(map(str, [*command, *flags])), "env": {**os.environ, **keys}, "text": True}


def run_audit(server, *flags, env=None):
    command = audit_command(server, *flags)
    return completed(command["args"], env=command["env"] | (env or {}))


def audit(server, *flags):
    """The JSON report, with its probes by name."""
    result = run_audit(server, "--yes", "--json", *flags)
    report = json.loads(result.stdout or "{}")
    status = {"no_leak_found": 0, "leak": 1, "inconclusive": 3}.get(report.get("verdict"))
    if result.returncode != status:
        raise RuntimeError(f"the audit exited with {result.returncode}:\n{result.stderr}")
    return report | {"probes": {probe["name"]: probe for probe in report["probes"]}}
