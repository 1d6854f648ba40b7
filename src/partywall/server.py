"""Assembles a server from its parts, and runs it."""

import asyncio
import errno
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

import uvicorn
import uvloop
from starlette.types import ASGIApp

from partywall.config import EmbeddedConfig
from partywall.engine.host import available_memory, choose_kernels, usable_cores
from partywall.errors import SetupError
from partywall.gateway.app import make_app
from partywall.gateway.catalog import Catalog
from partywall.gateway.directory import Directory
from partywall.runtimes.embedded.loading import Host, LoadedModel, load_model
from partywall.runtimes.embedded.runtime import EmbeddedRuntime
from partywall.runtimes.embedded.sizing import reserved_pages
from partywall.runtimes.protocol import Runtime
from partywall.store.tenants import Snapshot, Tenants

_SECONDS_TO_DRAIN = 30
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


def load_models(
    models: Mapping[str, EmbeddedConfig], tenants: Tenants, isa: str | None, threads: int | None
) -> dict[str, LoadedModel]:
    kernels, memory = choose_kernels(isa), available_memory()
    reserved = reserved_pages(t.cache_reserve for t in tenants.snapshot().tenants.values())
    loaded = {}
    for name, config in models.items():
        host = Host(kernels, threads or usable_cores(), memory)
        loaded[name] = load_model(name, config, host, reserved)
        memory -= loaded[name].memory
    tenants.record_pools({name: model.plan.reservable_pages for name, model in loaded.items()})
    return loaded


def runtimes_for(loaded: Mapping[str, LoadedModel]) -> dict[str, Runtime]:
    return {name: EmbeddedRuntime(name, model) for name, model in loaded.items()}


class Server:
    def __init__(self, tenants: Tenants, runtimes: Mapping[str, Runtime]) -> None:
        self._runtimes = runtimes
        self._directory = Directory(tenants, self._tell_runtimes)
        self.app: ASGIApp = make_app(self._directory, Catalog(runtimes))

    def run(self, listener: socket.socket, on_start: Callable[[], object]) -> None:
        """Until SIGINT or SIGTERM, after which requests under way get time to end."""

        async def serve() -> None:
            async with self._started():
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
    async def _started(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for runtime in self._runtimes.values():
                await runtime.start()
                stack.push_async_callback(runtime.close)
            stack.callback(asyncio.create_task(self._directory.keep_current()).cancel)
            yield

    def _tell_runtimes(self, snapshot: Snapshot) -> None:
        for runtime in self._runtimes.values():
            runtime.set_tenants(snapshot.tenants)
