"""Runs a gateway in front of its models."""

import asyncio
import errno
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import uvicorn
import uvloop
from starlette.types import ASGIApp

from partywall.errors import SetupError
from partywall.gateway.app import make_app
from partywall.gateway.catalog import Catalog
from partywall.gateway.directory import Directory
from partywall.runtimes.served import ServedModel
from partywall.store.database import StoreError
from partywall.store.fleet import SECONDS_BETWEEN_REPORTS
from partywall.store.store import Store
from partywall.store.tenants import Snapshot

_SECONDS_TO_DRAIN = 30
_SECONDS_BETWEEN_LOOKS = 0.25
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
        return SetupError(f"port {port} on {host} is already in use; choose another with --port")
    return SetupError(f"cannot listen on {host} port {port}: {error.strerror}")


class Server:
    def __init__(self, store: Store, models: Mapping[str, ServedModel]) -> None:
        self._store, self._models = store, models
        self._runtimes = [r for model in models.values() for r in model.runtimes.values()]
        self._directory = Directory(store.tenants, self._apply)
        self.app: ASGIApp = make_app(self._directory, Catalog(models))

    def run(self, listener: socket.socket, on_start: Callable[[], object]) -> None:
        """Until SIGINT or SIGTERM, after which requests under way get time to end."""

        async def serve() -> None:
            async with self._started(f"{socket.gethostname()}:{listener.getsockname()[1]}"):
                on_start()
                await self._http.serve([listener])

        self._http = self._http_server()
        uvloop.run(serve())

    def stop(self) -> None:
        """Ends `run` as a signal would. Any thread may call it."""
        self._http.should_exit = True

    def _http_server(self) -> uvicorn.Server:
        config = uvicorn.Config(
            self.app,
            http="httptools",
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
    async def _started(self, name: str) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for runtime in self._runtimes:
                await runtime.start()
                stack.push_async_callback(runtime.close)
            stack.callback(asyncio.create_task(self._directory.keep_current()).cancel)
            stack.push_async_callback(self._report, name, None)
            stack.callback(asyncio.create_task(self._keep_reporting(name)).cancel)
            yield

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
            model.preferred = snapshot.preferred_roles.get(name, "primary")
        for runtime in self._runtimes:
            runtime.set_tenants(snapshot.tenants)
