"""Runs a gateway in front of its models."""

import asyncio
import errno
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from partywall.admin.app import AdminApp
from partywall.config import Config
from partywall.errors import SetupError
from partywall.gateway.app import make_app
from partywall.gateway.catalog import Catalog
from partywall.gateway.connections import impatient_protocol
from partywall.gateway.desk import Desk
from partywall.gateway.directory import Directory
from partywall.gateway.meter import Meter
from partywall.gateway.quotas import Quotas
from partywall.gateway.recorder import Recorder
from partywall.runtimes.served import ServedModel
from partywall.store.database import StoreError
from partywall.store.fleet import SECONDS_BETWEEN_REPORTS
from partywall.store.models import ModelSettings
from partywall.store.secrets import secret_in
from partywall.store.store import Store
from partywall.store.tenants import Snapshot
from partywall.watch.alerts import Alerts
from partywall.watch.sentinel import lanes_within
from partywall.watch.watch import Watch

_SECONDS_TO_DRAIN = 30
_SECONDS_BETWEEN_LOOKS = 0.4
_BACKLOG = 2048


def bind(host: str, port: int) -> socket.socket:
    """Done first, so that a port in use is found before a long download."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot listen on {host!r}: it is not a known host") from error
    listener = socket.socket(family, kind)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from error
    return listener


def listen(listener: socket.socket) -> None:
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise _cannot_listen(host, port, error) from error


def _cannot_listen(host: str, port: int, error: OSError) -> SetupError:
    if error.errno == errno.EADDRINUSE:
        return SetupError(f"port {port} on {host} is already in use; choose another")
    return SetupError(f"cannot listen on {host} port {port}: {error.strerror}")


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server:
    def __init__(self, store: Store, models: Mapping[str, ServedModel], config: Config) -> None:
        self._store, self._models, self._config = store, models, config
        self._runtimes = [r for model in models.values() for r in model.runtimes.values()]
        self._directory = Directory(store.tenants, self._apply)
        self._recorder = Recorder(store.ledger, Meter(store.usage))
        self._quotas = Quotas(store.allowances)
        alerts = Alerts(config.webhook, secret_in(store.folder, "webhook.key"))
        self.watch = Watch(store, models, self._recorder, alerts)
        parts = self._directory, Catalog(models), self._recorder, self._quotas
        self.app: ASGIApp = make_app(Desk(*parts, config.client_timeout))
        key = secret_in(store.folder, "admin.key")
        self._admin_app = AdminApp(key, store, models, self._recorder, self.watch)
        self._admin_port: int | None = None

    def run(
        self,
        listener: socket.socket,
        on_start: Callable[[], object],
        admin: socket.socket | None = None,
    ) -> None:
        """Until SIGINT or SIGTERM, after which requests under way get time to end."""

        async def serve() -> None:
            async with self._started(listener):
                on_start()
                await self._http.serve([listener, *filter(None, [admin])])

        self._admin_port = admin.getsockname()[1] if admin else None
        self._http = self._http_server()
        uvloop.run(serve())

    async def _by_port(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._admin_app if scope["server"][1] == self._admin_port else self.app
        await app(scope, receive, send)

    def stop(self) -> None:
        """Ends `run` as a signal would. Any thread may call it."""
        self._http.should_exit = True

    def _http_server(self) -> uvicorn.Server:
        config = uvicorn.Config(
            self._by_port,
            interface="asgi3",
            http=impatient_protocol(self._config.client_timeout),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            # Longer than clients keep a connection, so that they never send into a closing one.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_SECONDS_TO_DRAIN,
        )
        return uvicorn.Server(config)

    @asynccontextmanager
    async def _started(self, listener: socket.socket) -> AsyncIterator[None]:
        name = self._recorder.gateway = f"{socket.gethostname()}:{listener.getsockname()[1]}"
        async with AsyncExitStack() as stack:
            for runtime in self._runtimes:
                await runtime.start()
                stack.push_async_callback(runtime.close)
            stack.push_async_callback(self._recorder.flush)
            stack.push_async_callback(self._recorder.meter.flush)
            self._quotas.start(name)
            self.watch.start(self._directory, f"{url_of(listener)}/v1")
            stack.push_async_callback(self.watch.stop)
            # A quarantine from before a restart must hold from the first request.
            await self._directory.is_current()
            self.watch.patrol(lanes_within(self._config.sentinel))
            for work in (
                self._directory.keep_current,
                self._recorder.keep_writing,
                self._recorder.meter.keep_writing,
                self._quotas.keep_settling,
                self._keep_pruning,
            ):
                stack.callback(asyncio.create_task(work()).cancel)
            stack.push_async_callback(self._report, name, None)
            stack.callback(asyncio.create_task(self._keep_reporting(name)).cancel)
            yield

    async def _keep_pruning(self) -> None:
        while days := self._config.retention_days:
            with suppress(SetupError):  # the recorder logs it
                await asyncio.to_thread(self._store.ledger.prune, time.time() - days * 86_400)
            await asyncio.sleep(3600)

    async def _keep_reporting(self, name: str) -> None:
        reported, due = None, 0.0
        while True:
            models = [model.describe() for model in self._models.values()]
            if (models != reported or time.monotonic() >= due) and await self._report(name, models):
                reported, due = models, time.monotonic() + SECONDS_BETWEEN_REPORTS
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    async def _report(self, name: str, models: list[dict[str, Any]] | None) -> bool:
        try:
            await asyncio.to_thread(self._store.fleet.report, name, models)
        except StoreError:  # the directory logs it
            return False
        return True

    def _apply(self, snapshot: Snapshot) -> None:
        for name, model in self._models.items():
            self.watch.apply(model, snapshot.models.get(name) or ModelSettings(name))
        for runtime in self._runtimes:
            runtime.set_tenants(snapshot.tenants)
