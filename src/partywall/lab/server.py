"""Assembles a throwaway server around a fault. It listens on loopback only, and keeps nothing."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from partywall import server
from partywall.assembly import Assembly
from partywall.config import Config, EmbeddedConfig
from partywall.lab.fault import Fault
from partywall.runtimes.embedded.runtime import EmbeddedRuntime
from partywall.runtimes.protocol import Runtime
from partywall.runtimes.served import ServedModel
from partywall.store.store import Store, open_store
from partywall.watch.replay import Replayed

CONTEXT = 2048
_CACHE_MB = 256


@dataclass(frozen=True)
class Bench:
    server: server.Server
    listener: socket.socket
    store: Store
    keys: dict[str, str]
    model: str
    models: dict[str, ServedModel]
    faulty: Replayed

    @property
    def base_url(self) -> str:
        return f"{server.url_of(self.listener)}/v1"


@contextmanager
def lab_server(
    fault: Fault, model: str, port: int, replay: float = 0, *, with_others: bool = False
) -> Iterator[Bench]:
    """The sentinel is off. `with_others` adds a sound fallback, and a sound second model."""
    with (
        server.bind("127.0.0.1", port) as listener,
        tempfile.TemporaryDirectory() as data,
        open_store(Path(data)) as store,
    ):
        keys = {name: store.tenants.add(name).secret for name in ("victim", "bystander")}
        assembly, config = Assembly(store), EmbeddedConfig(context=CONTEXT, cache_mb=_CACHE_MB)
        loaded = assembly.load(model, config)
        loaded = replace(loaded, scheduler=fault.in_engine(loaded.scheduler, CONTEXT))
        engine = EmbeddedRuntime(model, loaded)
        faulty = Replayed(fault.in_runtime(engine), engine, replay)
        runtimes: dict[str, Runtime] = {"primary": faulty}
        models = {model: ServedModel(model, runtimes)}
        if with_others:
            # A short context keeps their probes short.
            sound = EmbeddedConfig(source=model, context=CONTEXT // 4, cache_mb=_CACHE_MB)
            runtimes["fallback"] = assembly.runtime(model, sound)
            models["other"] = ServedModel("other", {"primary": assembly.runtime("other", sound)})
        leaky = server.Server(store, models, Config.model_validate({"sentinel": 0}))
        leaky.app = fault.in_gateway(leaky.app)
        server.listen(listener)
        yield Bench(leaky, listener, store, keys, model, models, faulty)
