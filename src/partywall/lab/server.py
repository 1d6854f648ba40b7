"""Assembles a throwaway server around a fault. It listens on loopback only, and keeps nothing."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from partywall import server
from partywall.assembly import Assembly
from partywall.config import EmbeddedConfig
from partywall.lab.fault import Fault
from partywall.runtimes.embedded.runtime import EmbeddedRuntime
from partywall.runtimes.served import ServedModel
from partywall.store.store import open_store
from partywall.watch.replay import Replayed

CONTEXT = 2048
_CACHE_MB = 256


@dataclass(frozen=True)
class Bench:
    server: server.Server
    listener: socket.socket
    keys: list[str]

    @property
    def base_url(self) -> str:
        return f"http://127.0.0.1:{self.listener.getsockname()[1]}/v1"


@contextmanager
def lab_server(
    fault: Fault, model: str, port: int, replay: float | Literal["hold"] = 0
) -> Iterator[Bench]:
    with (
        server.bind("127.0.0.1", port) as listener,
        tempfile.TemporaryDirectory() as data,
        open_store(Path(data)) as store,
    ):
        keys = [store.tenants.add(name).secret for name in ("a", "b")]
        config = EmbeddedConfig(context=CONTEXT, cache_mb=_CACHE_MB)
        loaded = Assembly(store).load(model, config)
        loaded = replace(loaded, scheduler=fault.in_engine(loaded.scheduler, CONTEXT))
        engine = EmbeddedRuntime(model, loaded)
        runtime = Replayed(fault.in_runtime(engine), engine, replay)
        leaky = server.Server(store, {model: ServedModel(model, {"primary": runtime})})
        leaky.app = fault.in_gateway(leaky.app)
        server.listen(listener)
        yield Bench(leaky, listener, keys)
