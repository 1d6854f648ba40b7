"""Assembles a throwaway server around a fault. It listens on loopback only, and keeps nothing."""

import math
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from partywall.assembly import ModelLoader
from partywall.config import Config, EmbeddedConfig, ReplaySetting, UpstreamConfig
from partywall.engine.checkpoint import fetch_description
from partywall.engine.families import read_model_spec
from partywall.engine.page_budget import most_pages
from partywall.lab.fault import Fault
from partywall.lab.lab_model import source_for
from partywall.lifecycle.deployment import Deployment
from partywall.lifecycle.served_model import ServedModel
from partywall.listeners import bind, listen, url_of
from partywall.runtimes.embedded.embedded_runtime import EmbeddedRuntime
from partywall.runtimes.embedded.loading import LoadedModel, this_host
from partywall.runtimes.embedded.sizing import MB
from partywall.server import Server
from partywall.store.store import Store, open_store
from partywall.verification.exact_replay import ExactReplay

CONTEXT = 2048
_CACHE_MB = 256
_CONFIG = Config.model_validate({"sentinel": 0})


@dataclass(frozen=True)
class Lab:
    server: Server
    listener: socket.socket
    store: Store
    keys: dict[str, str]
    model: ServedModel  # whose primary has the fault
    pages: int  # in that one's cache

    @property
    def base_url(self) -> str:
        return f"{url_of(self.listener)}/v1"


def faulty_deployment(
    name: str, sound: LoadedModel, fault: Fault, replay: ReplaySetting
) -> Deployment:
    """Replay shares only the weights with what is planted, as it would with a real fault."""
    loaded = replace(sound, scheduler=fault.in_engine(sound))
    runtime = EmbeddedRuntime(name, loaded)
    pool = loaded.scheduler.pool
    return Deployment(
        name, "primary", fault.in_runtime(runtime), ExactReplay(runtime), replay, pool
    )


def _config_of(source: str, context: int) -> EmbeddedConfig:
    """The cache holds at least two whole contexts, with their side pages."""
    layout = read_model_spec(fetch_description(source, None)).layout
    one_context = most_pages(layout, context) * 2 * layout.f16_per_page
    cache_mb = max(_CACHE_MB, math.ceil(2 * one_context / MB))
    return EmbeddedConfig(source=source, context=context, cache_mb=cache_mb)


@contextmanager
def _throwaway(port: int) -> Iterator[tuple[socket.socket, Store, dict[str, str]]]:
    with (
        bind("127.0.0.1", port) as listener,
        tempfile.TemporaryDirectory() as data,
        open_store(Path(data)) as store,
    ):
        keys = {name: store.tenants.add(name).secret for name in ("victim", "bystander")}
        yield listener, store, keys


@contextmanager
def open_upstream_lab(model: str, config: UpstreamConfig) -> Iterator[Lab]:
    """In front of an engine that has the fault itself. The sentinel is off."""
    with _throwaway(0) as (listener, store, keys):
        models = ModelLoader(store, this_host()).models({model: config})
        server = Server(store, models, _CONFIG, listener)
        listen(listener)
        yield Lab(server, listener, store, keys, models[model], pages=0)


@contextmanager
def open_lab(
    fault: Fault, model: str, port: int, replay: float = 0, *, with_others: bool = False
) -> Iterator[Lab]:
    """The sentinel is off. `with_others` adds a sound fallback, and a sound second model."""
    host = this_host()
    host.require_kernels()  # before anything is downloaded
    with _throwaway(port) as (listener, store, keys), source_for(fault, model) as source:
        loader = ModelLoader(store, host)
        loaded = loader.load(model, _config_of(source, CONTEXT))
        deployments = [faulty_deployment(model, loaded, fault, replay)]
        others = {}
        if with_others:
            # A short context keeps their probes short.
            sound = _config_of(source, CONTEXT // 4)
            deployments.append(loader.deployment(model, "fallback", sound))
            others = loader.models({"other": sound})
        faulty = ServedModel(model, deployments)
        server = Server(store, {model: faulty, **others}, _CONFIG, listener, None, fault.in_gateway)
        listen(listener)
        yield Lab(server, listener, store, keys, faulty, loaded.plan.pages)
