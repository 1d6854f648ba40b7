"""A server on a thread of the test's own process, whose engine the test can look into."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

from harness.partywall import tenants_in
from partywall import server
from partywall.config import EmbeddedConfig


@contextmanager
def served_in_process(folder, data, **config):
    with tenants_in(data) as tenants, server.bind("127.0.0.1", 0) as listener:
        keys = [tenants.add(name).secret for name in "ab"]
        models = {"tiny": EmbeddedConfig(source=str(folder), **config)}
        loaded = server.load_models(models, tenants, None, 1)
        instance = server.Server(tenants, server.runtimes_for(loaded))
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
                model="tiny",
                scheduler=loaded["tiny"].scheduler,
            )
        finally:
            instance.stop()
            thread.join()
