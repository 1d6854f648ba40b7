"""`partywall serve`. Flags override the config, and none of either can turn isolation off."""

import gc
import json
import logging
import os
import resource
import shlex
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from partywall.cli.common import ConfigFile, Data, data_folder
from partywall.console.admin_addresses import AdminAddress, advertised
from partywall.errors import SetupError
from partywall.listeners import bind, listen, url_of
from partywall.logs import log_as_json
from partywall.weights_modes import WeightsMode

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FIRST_TENANT = "default"
# The kernel sets on which w8a8-reduced has been measured ahead of w8a8.
_WITHOUT_VNNI = ("avx2", "avx512")

_SECONDS_TO_STOP = 10
_QUESTION = "What is the capital of France?"
_FIRST_REQUESTS: dict[str, tuple[str, dict[str, object]]] = {
    "generate": (
        "chat/completions",
        {"messages": [{"role": "user", "content": _QUESTION}], "max_tokens": 32, "temperature": 0},
    ),
    "embed": ("embeddings", {"input": _QUESTION}),
    "rank": ("rerank", {"query": _QUESTION, "documents": ["Pears are sweet.", "It is Paris."]}),
}
_log = logging.getLogger(__name__)


def serve(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A hub id, a folder or a GGUF file. "
            f"Default: the config's models, or else {DEFAULT_MODEL}."
        ),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    admin_host: Annotated[str, typer.Option(help="For the console and metrics.")] = "127.0.0.1",
    admin_port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 0,
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Default: one for each core.")
    ] = None,
    weights: Annotated[
        WeightsMode | None,
        typer.Option(
            help="Bits for each weight: 16 (the default), 8 or 4. w8a8 has 8-bit activations too, "
            "and w8a8-reduced is its counterpart for a CPU without VNNI."
        ),
    ] = None,
    cache_mb: Annotated[
        int | None,
        typer.Option(min=1, help="KV cache for each model. Default: 2048, if memory allows."),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(min=2, help="Tokens in a prompt and its reply. Default: the model's own."),
    ] = None,
    data: Data = None,
    config: ConfigFile = None,
) -> None:
    """Serve models to tenants that cannot see each other's prompts."""
    hangups: list[object] = []
    signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))

    from partywall.assembly import open_server
    from partywall.lifecycle.config_source import ConfigSource
    from partywall.runtimes.embedded.loading import this_host

    log_as_json()
    _allow_all_the_files_we_may()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    flags = {"cache_mb": cache_mb, "context": context, "weights": weights}
    source = ConfigSource(config, DEFAULT_MODEL, model, flags)
    reading = source.read()
    settings = reading.config
    if port and port == admin_port:
        raise SetupError("--admin-port must differ from --port")
    folder = data_folder(data)
    machine = this_host(os.environ.get("PARTYWALL_ISA"), threads)
    with (
        bind(host, port) as listener,
        bind(admin_host, admin_port) as admin_listener,
        open_server(folder, settings, machine, listener, admin_listener, (source, reading)) as made,
        advertised(folder, AdminAddress(url_of(admin_listener), str(source.path.absolute()))),
    ):
        server, loaded = made
        listen(listener)
        listen(admin_listener)
        url = f"{url_of(listener)}/v1"

        def announce() -> None:
            gc.freeze()  # a collection stops every stream, and need not go through all this
            assert server.reloader is not None
            _on_hangup(server.reloader.ask, hangups)
            for name, one in loaded:
                context = one.plan.context
                print(f"{name}: a context of {context} tokens, on {one.kernels.name} kernels")
                if one.provenance["weights"] == "w8a8" and one.kernels.name in _WITHOUT_VNNI:
                    print(f"{name}: without VNNI, weights w8a8-reduced prefill faster than w8a8")
            models = server.pipeline.catalog.served()
            for served in models:
                primary = served.deployments["primary"]
                if primary.task != "generate" and (context := primary.runtime.status().context):
                    print(f"{served.name}: it can {primary.task} inputs of up to {context} tokens")
            if key := server.admin.add_first_tenant(FIRST_TENANT):
                print(_welcome(key, url, models[0].name, models[0].deployments["primary"].task))
            key_file = folder / "admin.key"
            print(f"Console at {url_of(admin_listener)}; sign in with the key in {key_file}")
            print(f"Serving at {url}", flush=True)

        server.run(announce, _exit_soon_regardless)


def _allow_all_the_files_we_may() -> None:
    """Each connection takes one, and the usual soft limit is only 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS states a limit that it does not grant
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _exit_soon_regardless() -> None:
    """A thread that waits for a frozen database cannot be cancelled."""

    def give_up() -> None:
        _log.error("stopping without waiting any longer; the latest records may be unwritten")
        os._exit(1)

    timer = threading.Timer(_SECONDS_TO_STOP, give_up)
    timer.daemon = True
    timer.start()


def _on_hangup(reload: Callable[[], object], earlier: list[object]) -> None:
    """`earlier` has any that came while the models were loading."""
    import asyncio

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
    if earlier:
        reload()


def _welcome(key: str, url: str, model: str, task: str) -> str:
    route, fields = _FIRST_REQUESTS[task]
    body = json.dumps({"model": model, **fields})
    curl = ["curl", f"{url}/{route}", "-H", f"Authorization: Bearer {key}"]
    curl += ["-H", "Content-Type: application/json", "-d", body]
    return (
        f"\nMade the tenant {FIRST_TENANT!r}. Its key is shown only this once:\n\n"
        f"  {key}\n\nTry it:\n\n  {shlex.join(curl)}\n"
    )
