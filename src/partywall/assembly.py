"""Builds a server from its config. Whatever cannot be loaded fails here, before it listens.

A reload has the same loader make its new deployments.
"""

import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from partywall.config import Config, EmbeddedConfig, KnownBad, ModelConfig, UpstreamConfig, roles_of
from partywall.engine.checkpoint import fetch_description
from partywall.engine.host import available_memory
from partywall.lifecycle.config_changes import Tables, drains_too_soon, keys_that_differ, own_table
from partywall.lifecycle.config_source import ConfigReading, ConfigSource
from partywall.lifecycle.deployment import Deployment, check_tasks
from partywall.lifecycle.reloader import Origin
from partywall.lifecycle.served_model import ServedModel
from partywall.runtimes.embedded.embedded_runtime import EmbeddedRuntime
from partywall.runtimes.embedded.encoder_loading import load_encoder
from partywall.runtimes.embedded.encoder_runtime import EncoderRuntime
from partywall.runtimes.embedded.loading import Host, LoadedModel, load_model
from partywall.runtimes.embedded.sizing import reserved_pages
from partywall.runtimes.embedded.upstream_recipe import refusing_with_a_recipe
from partywall.server import Server
from partywall.store.store import Store, open_store
from partywall.verification.encoder_replay import EncoderReplay
from partywall.verification.exact_replay import ExactReplay
from partywall.verification.verifier import Verifier

if TYPE_CHECKING:
    from partywall.runtimes.upstream.upstream_runtime import UpstreamRuntime


class ModelLoader:
    """Makes each configured model's deployments, sharing the host's memory among them."""

    def __init__(self, store: Store, host: Host) -> None:
        self._store = store
        self._host = host
        self.loaded: list[tuple[str, LoadedModel]] = []  # until each is released
        self._recorded: dict[str, int] | None = None
        self._recording = threading.Lock()

    def models(
        self, configs: Mapping[str, ModelConfig], known_bad: Sequence[KnownBad] = ()
    ) -> dict[str, ServedModel]:
        models = {}
        for name, config in configs.items():
            roles = roles_of(config).items()
            deployments = [self.deployment(name, *role, known_bad) for role in roles]
            check_tasks(name, config, deployments)
            models[name] = ServedModel(name, deployments)
        self.record_pools()
        return models

    def deployment(
        self, name: str, role: str, config: ModelConfig, known_bad: Sequence[KnownBad] = ()
    ) -> Deployment:
        config = own_table(config)
        if isinstance(config, EmbeddedConfig):
            self._host.require_kernels()  # before anything is downloaded
            source = config.source or name
            with refusing_with_a_recipe(source):
                # Only once, since a branch may move between two fetches.
                folder = fetch_description(source, config.revision)
            with refusing_with_a_recipe(source, folder):
                if encoder := self._encoder(name, role, config, folder):
                    return encoder
                loaded = self.load(name, config, folder)
            runtime = EmbeddedRuntime(name, loaded)
            pool = loaded.scheduler.pool
            replay = ExactReplay(runtime)
            return Deployment(name, role, runtime, replay, config.replay, pool, config)
        # Imported late: a server with only embedded models should not wait for an HTTP client.
        from partywall.runtimes.upstream.upstream_runtime import UpstreamRuntime
        from partywall.verification.reencoding import Reencoding
        from partywall.verification.rescoring import Rescoring

        upstream = UpstreamRuntime(config, self._store.fleet, self._store.admissions, known_bad)
        task = config.task
        verifier: Verifier | None = Rescoring(upstream) if upstream.rescores else None
        if task != "generate":
            verifier = Reencoding(upstream, task)
        return Deployment(name, role, upstream, verifier, config.replay, None, config, task)

    def _encoder(
        self, name: str, role: str, config: EmbeddedConfig, folder: Path
    ) -> Deployment | None:
        if (loaded := load_encoder(name, config, self._host, folder)) is None:
            return None
        self._host = replace(self._host, memory=self._host.memory - loaded.memory)
        runtime = EncoderRuntime(name, loaded)
        replay = EncoderReplay(runtime)
        return Deployment(
            name, role, runtime, replay, config.replay, None, config, loaded.spec.task
        )

    def load(self, name: str, config: EmbeddedConfig, folder: Path | None = None) -> LoadedModel:
        tenants = self._store.tenants.snapshot().tenants.values()
        host = self._host
        reserved = reserved_pages(tenant.cache_reserve for tenant in tenants)
        loaded = load_model(name, config, host, reserved, folder=folder, keeps_packed=True)
        self._host = replace(host, memory=host.memory - loaded.memory)
        self.loaded.append((name, loaded))
        return loaded

    def record_pools(self) -> None:
        """So that a reserve which these caches could not hold is refused."""
        with self._recording:
            smallest_last = sorted(self.loaded, key=lambda one: -one[1].plan.reservable_pages)
            pools = {name: loaded.plan.reservable_pages for name, loaded in smallest_last}
            if pools != self._recorded:
                self._store.tenants.record_pools(pools)
                self._recorded = pools

    # For a reload.

    def can_keep(self, deployment: Deployment, config: ModelConfig) -> bool:
        current = deployment.config
        if isinstance(current, EmbeddedConfig):
            has_halted = deployment.runtime.health == "refused"
            return not has_halted and set(keys_that_differ(current, config)) <= {"replay"}
        if not (isinstance(config, UpstreamConfig) and _upstream_of(deployment).can_become(config)):
            return False
        return not drains_too_soon(deployment.runtime.status().replicas, config)

    def adjust(
        self, deployment: Deployment, config: ModelConfig, known_bad: Sequence[KnownBad]
    ) -> None:
        deployment.config = config
        deployment.replay = config.replay
        if isinstance(config, UpstreamConfig):
            _upstream_of(deployment).reconfigure(config, known_bad)

    def load_all(self, tables: Tables, known_bad: Sequence[KnownBad]) -> list[Deployment]:
        # A cache takes its memory only as it fills, so the system does not yet count all of it.
        memories = [loaded.scheduler.pool.memory for _, loaded in list(self.loaded)]
        promised = sum(memory.free_pages * memory.data.strides[0] for memory in memories)
        self._host = replace(self._host, memory=available_memory() - promised)
        quickest_first = sorted(tables, key=lambda one: isinstance(tables[one], EmbeddedConfig))
        built: dict[tuple[str, str], Deployment] = {}
        try:
            for place in quickest_first:
                built[place] = self.deployment(*place, tables[place], known_bad)
        except Exception:
            for deployment in built.values():
                self.release(deployment)
            raise
        return [built[place] for place in tables]

    def release(self, deployment: Deployment) -> None:
        for entry in list(self.loaded):
            if entry[1].scheduler.pool is deployment.pool:
                self.loaded.remove(entry)


def _upstream_of(deployment: Deployment) -> "UpstreamRuntime":
    return cast("UpstreamRuntime", deployment.runtime)


@contextmanager
def open_server(
    folder: Path,
    config: Config,
    host: Host,
    listener: socket.socket,
    admin_listener: socket.socket | None = None,
    read_from: tuple[ConfigSource, ConfigReading] | None = None,
) -> Iterator[tuple[Server, list[tuple[str, LoadedModel]]]]:
    """With the embedded models that it has loaded, by name. It can reload only with `read_from`."""
    with open_store(folder, config.database) as store:
        loader = ModelLoader(store, host)
        models = loader.models(config.models, config.known_bad)
        origin = Origin(*read_from, loader) if read_from else None
        yield Server(store, models, config, listener, admin_listener, origin=origin), loader.loaded
