"""Assembles a throwaway server around a fault. It listens on loopback only, and keeps nothing."""

import gc
import math
import secrets
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from starlette.types import ASGIApp

from partywall.assembly import ModelLoader
from partywall.config import Config, EmbeddedConfig, ReplaySetting, UpstreamConfig
from partywall.console.credentials import AdminRole
from partywall.engine.checkpoint import fetch_description
from partywall.engine.families import read_model_spec
from partywall.engine.page_budget import most_pages
from partywall.lab.fault import Fault
from partywall.lab.lab_model import source_for
from partywall.lifecycle.deployment import Deployment
from partywall.lifecycle.served_model import ServedModel
from partywall.listeners import bind, listen, port_of, url_of
from partywall.runtimes.embedded.embedded_runtime import EmbeddedRuntime
from partywall.runtimes.embedded.loading import LoadedModel, this_host
from partywall.runtimes.embedded.sizing import MB
from partywall.server import Server
from partywall.store.store import Store, open_store
from partywall.verification.exact_replay import ExactReplay

CONTEXT = 2048
_CACHE_MB = 256
_CONFIG = Config.model_validate({"sentinel": 0})


class LabConsole(NamedTuple):
    """Where throwaway servers show their console. One sign-in lasts for all of them."""

    port: int
    key: str

    @classmethod
    def at(cls, port: int) -> "LabConsole":
        """With 0, a free port."""
        with bind("127.0.0.1", port) as listener:
            return cls(port_of(listener), secrets.token_hex(32))

    def __str__(self) -> str:
        return f"Console at http://127.0.0.1:{self.port}; sign in with {self.key}"


class _Setting(NamedTuple):
    listener: socket.socket
    admin_listener: socket.socket | None
    store: Store
    keys: dict[str, str]

    def lab(
        self,
        models: dict[str, ServedModel],
        pages: int = 0,
        middleware: Callable[[ASGIApp], ASGIApp] = lambda app: app,
    ) -> "Lab":
        """The first model has the fault."""
        server = Server(self.store, models, _CONFIG, self.listener, self.admin_listener, middleware)
        for listener in filter(None, (self.listener, self.admin_listener)):
            listen(listener)
        return Lab(server, self.listener, self.store, self.keys, next(iter(models.values())), pages)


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
def _throwaway(port: int, console: LabConsole | None) -> Iterator[_Setting]:
    with (
        bind("127.0.0.1", port) as listener,
        bind("127.0.0.1", console.port) if console else nullcontext() as admin_listener,
        tempfile.TemporaryDirectory() as data,
        open_store(Path(data)) as store,
    ):
        if console:
            Path(data, AdminRole.ADMIN.key_file).write_text(console.key)
        keys = {name: store.tenants.add(name).secret for name in ("victim", "bystander")}
        yield _Setting(listener, admin_listener, store, keys)


@contextmanager
def open_upstream_lab(
    model: str, config: UpstreamConfig, console: LabConsole | None = None
) -> Iterator[Lab]:
    """In front of an engine that has the fault itself. The sentinel is off."""
    with _throwaway(0, console) as setting:
        yield setting.lab(ModelLoader(setting.store, this_host()).models({model: config}))


@contextmanager
def open_lab(
    fault: Fault,
    model: str,
    port: int,
    replay: float = 0,
    *,
    with_others: bool = False,
    console: LabConsole | None = None,
) -> Iterator[Lab]:
    """The sentinel is off. `with_others` adds a sound fallback, and a sound second model."""
    host = this_host()
    host.require_kernels()  # before anything is downloaded
    gc.collect()  # a drill's last lab is full of cycles, which hold its models
    with _throwaway(port, console) as setting, source_for(fault, model) as source:
        loader = ModelLoader(setting.store, host)
        loaded = loader.load(model, _config_of(source, CONTEXT))
        deployments = [faulty_deployment(model, loaded, fault, replay)]
        others = {}
        if with_others:
            # A short context keeps their probes short.
            sound = _config_of(source, CONTEXT // 4)
            deployments.append(loader.deployment(model, "fallback", sound))
            others = loader.models({"other": sound})
        models = {model: ServedModel(model, deployments), **others}
        yield setting.lab(models, loaded.plan.pages, fault.in_gateway)
