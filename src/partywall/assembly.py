"""Builds each configured model's runtimes. Whatever can fail to load, fails here."""

from collections.abc import Mapping

from partywall.config import EmbeddedConfig, ModelConfig, roles_of
from partywall.runtimes.embedded.loading import Host, LoadedModel, load_model, this_host
from partywall.runtimes.embedded.runtime import EmbeddedRuntime
from partywall.runtimes.embedded.sizing import reserved_pages
from partywall.runtimes.protocol import Runtime
from partywall.runtimes.served import ServedModel
from partywall.store.store import Store
from partywall.watch.replay import Replayed


class Assembly:
    def __init__(self, store: Store, isa: str | None = None, threads: int | None = None) -> None:
        self._store = store
        self._host = this_host(isa, threads)
        self.loaded: list[tuple[str, LoadedModel]] = []

    def models(self, configs: Mapping[str, ModelConfig]) -> dict[str, ServedModel]:
        models = {
            name: ServedModel(name, {r: self.runtime(name, c) for r, c in roles_of(config).items()})
            for name, config in configs.items()
        }
        smallest_last = sorted(self.loaded, key=lambda one: -one[1].plan.reservable_pages)
        self._store.tenants.record_pools({n: m.plan.reservable_pages for n, m in smallest_last})
        return models

    def runtime(self, name: str, config: ModelConfig) -> Runtime:
        if isinstance(config, EmbeddedConfig):
            engine = EmbeddedRuntime(name, self.load(name, config))
            return Replayed(engine, engine, config.replay)
        # Imported late: a server with only embedded models should not wait for an HTTP client.
        from partywall.runtimes.upstream.runtime import UpstreamRuntime

        return UpstreamRuntime(config, self._store.fleet)

    def load(self, name: str, config: EmbeddedConfig) -> LoadedModel:
        tenants = self._store.tenants.snapshot().tenants.values()
        host = self._host
        loaded = load_model(name, config, host, reserved_pages(t.cache_reserve for t in tenants))
        self._host = Host(host.kernels, host.threads, host.memory - loaded.memory)
        self.loaded.append((name, loaded))
        return loaded
