"""Builds a server from its config. Whatever cannot be loaded fails here, before it listens."""

import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from partywall.config import Config, EmbeddedConfig, ModelConfig, roles_of
from partywall.lifecycle.deployment import Deployment
from partywall.lifecycle.served_model import ServedModel
from partywall.runtimes.embedded.embedded_runtime import EmbeddedRuntime
from partywall.runtimes.embedded.loading import Host, LoadedModel, load_model
from partywall.runtimes.embedded.sizing import reserved_pages
from partywall.server import Server
from partywall.store.store import Store, open_store
from partywall.verification.exact_replay import ExactReplay


class ModelLoader:
    """Makes each configured model's deployments, sharing the host's memory among them."""

    def __init__(self, store: Store, host: Host) -> None:
        self._store = store
        self._host = host
        self.loaded: list[tuple[str, LoadedModel]] = []

    def models(self, configs: Mapping[str, ModelConfig]) -> dict[str, ServedModel]:
        models = {}
        for name, config in configs.items():
            roles = roles_of(config).items()
            models[name] = ServedModel(name, [self.deployment(name, *role) for role in roles])
        smallest_last = sorted(self.loaded, key=lambda one: -one[1].plan.reservable_pages)
        self._store.tenants.record_pools({n: m.plan.reservable_pages for n, m in smallest_last})
        return models

    def deployment(self, name: str, role: str, config: ModelConfig) -> Deployment:
        if isinstance(config, EmbeddedConfig):
            loaded = self.load(name, config)
            runtime = EmbeddedRuntime(name, loaded)
            pool = loaded.scheduler.pool
            return Deployment(name, role, runtime, ExactReplay(runtime), config.replay, pool)
        # Imported late: a server with only embedded models should not wait for an HTTP client.
        from partywall.runtimes.upstream.upstream_runtime import UpstreamRuntime
        from partywall.verification.rescoring import Rescoring

        upstream = UpstreamRuntime(config, self._store.fleet, self._store.admissions)
        verifier = Rescoring(upstream) if upstream.rescores else None
        return Deployment(name, role, upstream, verifier, config.replay)

    def load(self, name: str, config: EmbeddedConfig) -> LoadedModel:
        tenants = self._store.tenants.snapshot().tenants.values()
        host = self._host
        loaded = load_model(name, config, host, reserved_pages(t.cache_reserve for t in tenants))
        self._host = Host(host.kernels, host.threads, host.memory - loaded.memory)
        self.loaded.append((name, loaded))
        return loaded


@contextmanager
def open_server(
    folder: Path,
    config: Config,
    host: Host,
    listener: socket.socket,
    admin_listener: socket.socket | None = None,
) -> Iterator[tuple[Server, list[tuple[str, LoadedModel]]]]:
    """With the embedded models that it has loaded, by name."""
    with open_store(folder, config.database) as store:
        loader = ModelLoader(store, host)
        models = loader.models(config.models)
        yield Server(store, models, config, listener, admin_listener), loader.loaded
