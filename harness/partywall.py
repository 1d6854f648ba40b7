"""`partywall serve`, run as a user would run it."""

import contextlib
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
