"""`partywall serve`."""

import gc
import json
import os
import shlex
import signal
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from partywall.cli.common import ConfigFile, Data, open_store
from partywall.errors import SetupError
from partywall.logs import log_as_json

if TYPE_CHECKING:
    from partywall.config import Config, ModelConfig
    from partywall.store.tenants import NewKey

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FIRST_TENANT = "default"


def serve(
    model: Annotated[
        str | None,
        typer.Argument(
            help=f"A hub id or a folder. Default: the config's models, or else {DEFAULT_MODEL}."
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
        Literal["bf16", "q8"] | None,
        typer.Option(help="16 bits for each weight (the default), or 8."),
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
    from partywall import server
    from partywall.assembly import Assembly
    from partywall.config import read_config

    log_as_json()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    settings = read_config(config)
    models = _models(
        settings, model, {"cache_mb": cache_mb, "context": context, "weights": weights}
    )
    if port and port == admin_port:
        raise SetupError("--admin-port must differ from --port")
    with (
        server.bind(host, port) as listener,
        server.bind(admin_host, admin_port) as admin,
        open_store(data, config) as store,
    ):
        assembly = Assembly(store, os.environ.get("PARTYWALL_ISA"), threads)
        served = assembly.models(models)
        server.listen(listener)
        server.listen(admin)
        url = f"{server.url_of(listener)}/v1"

        def announce() -> None:
            gc.freeze()  # a collection stops every stream, and need not go through all this
            for name, one in assembly.loaded:
                kernels = one.scheduler.model.kernels.name
                print(f"{name}: a context of {one.plan.context} tokens, on {kernels} kernels")
            if key := store.tenants.add_if_first(FIRST_TENANT):
                print(_welcome(key, url, next(iter(models))))
            password = store.folder / "admin.key"
            print(f"Console at {server.url_of(admin)}; its password is in {password}")
            print(f"Serving at {url}", flush=True)

        server.Server(store, served, settings).run(listener, announce, admin)


def _models(
    config: "Config", named: str | None, flags: dict[str, int | str | None]
) -> dict[str, "ModelConfig"]:
    from partywall.config import EmbeddedConfig

    models = dict(config.models)
    if named is not None or not models:
        models.setdefault(DEFAULT_MODEL if named is None else named, EmbeddedConfig())
    given = {key: value for key, value in flags.items() if value is not None}

    def overridden(model: "ModelConfig") -> "ModelConfig":
        changes = {key: value for key, value in given.items() if key in type(model).model_fields}
        fallback = model.fallback and overridden(model.fallback)
        return model.model_copy(update={**changes, "fallback": fallback})

    return {name: overridden(model) for name, model in models.items()}


def _welcome(key: "NewKey", url: str, model: str) -> str:
    message = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"model": model, "messages": [message], "max_tokens": 32, "temperature": 0})
    curl = ["curl", f"{url}/chat/completions", "-H", f"Authorization: Bearer {key.secret}"]
    curl += ["-H", "Content-Type: application/json", "-d", body]
    return (
        f"\nMade the tenant {key.tenant!r}. Its key is shown only this once:\n\n"
        f"  {key.secret}\n\nTry it:\n\n  {shlex.join(curl)}\n"
    )
