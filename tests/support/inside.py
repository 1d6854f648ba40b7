"""A server on a thread of the test's own process, whose engine the test can look into."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

from harness.partywall import tenants_in
from partywall.assembly import open_server
from partywall.config import Config
from partywall.listeners import bind, listen, port_of, url_of
from partywall.runtimes.embedded.loading import this_host


@contextmanager
def served_in_process(folder, data, name="tiny", gateway=None, **settings):
    """The `settings` are the model's, and `gateway` has the config's others."""
    with tenants_in(data) as tenants:
        keys = [tenants.add(tenant).secret for tenant in "ab"]
    models = {name: {"source": str(folder), **settings}}
    config = Config.model_validate({"sentinel": 0, "models": models, **(gateway or {})})
    with (
        bind("127.0.0.1", 0) as listener,
        bind("127.0.0.1", 0) as admin,
        open_server(data, config, this_host(threads=1), listener, admin) as (instance, loaded),
    ):
        listen(listener)
        listen(admin)
        started = threading.Event()
        thread = threading.Thread(target=instance.run, args=[started.set])
        thread.start()
        assert started.wait(60)
        port = port_of(listener)
        origin = f"http://127.0.0.1:{port}"
        try:
            yield SimpleNamespace(
                port=port,
                origin=origin,
                base_url=f"{origin}/v1",
                keys=keys,
                data=data,
                output=lambda: f"Console at {url_of(admin)};",
                instance=instance,
                model=name,
                scheduler=loaded[0][1].scheduler,
                backend=loaded[0][1].runner.backend,
            )
        finally:
            instance.stop()
            thread.join()
