"""A server on a thread of the test's own process, whose engine the test can look into."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

from partywall import server
from partywall.assembly import Assembly
from partywall.config import Config, EmbeddedConfig
from partywall.store.store import open_store


@contextmanager
def served_in_process(folder, data, **config):
    with open_store(data) as store, server.bind("127.0.0.1", 0) as listener:
        keys = [store.tenants.add(name).secret for name in "ab"]
        models = {"tiny": EmbeddedConfig(source=str(folder), **config)}
        assembly = Assembly(store, threads=1)
        instance = server.Server(
            store, assembly.models(models), Config.model_validate({"sentinel": 0})
        )
        server.listen(listener)
        started = threading.Event()
        thread = threading.Thread(target=instance.run, args=(listener, started.set))
        thread.start()
        assert started.wait(60)
        port = listener.getsockname()[1]
        origin = f"http://127.0.0.1:{port}"
        try:
            yield SimpleNamespace(
                port=port,
                origin=origin,
                base_url=f"{origin}/v1",
                keys=keys,
                store=store,
                model="tiny",
                scheduler=assembly.loaded[0][1].scheduler,
            )
        finally:
            instance.stop()
            thread.join()
