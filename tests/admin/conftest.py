from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web

from harness.partywall import gateway
from tests.store.conftest import cluster, url
from tests.support.admin_port import PRICE, with_clients
from tests.support.proxy import proxy

__all__ = ["cluster", "url"]


@pytest.fixture(scope="session")
def open_shop(tiny_folder):
    """A gateway with a priced model and a free one. `.alerts` has what its webhook was sent."""

    @contextmanager
    def start(**settings):
        model = {"source": tiny_folder, "cache_mb": 32, "replay": 0}
        models = {"@acme/tiny": model | {"price": PRICE}, "=free": model}
        with ExitStack() as stack:
            nobody = SimpleNamespace(model="", keys=[])
            hook = stack.enter_context(proxy(nobody, intercept=lambda *_: web.Response(status=204)))
            settings = {"webhook": hook.origin, "access_log": True, **settings}
            server = stack.enter_context(gateway(models, "--threads", 1, **settings))
            server.alerts = hook.seen
            server.models = models
            server.settings = settings
            yield stack.enter_context(with_clients(server))

    return start


@pytest.fixture(scope="session")
def shop(open_shop):
    with open_shop() as server:
        yield server
