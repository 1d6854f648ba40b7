"""`partywall tenant`."""

import re
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from partywall.cli.common import ConfigFile, Data, Json, open_store, report, report_all, timestamp
from partywall.cli.model import known_models
from partywall.errors import SetupError

if TYPE_CHECKING:
    from partywall.store.store import Store

app = typer.Typer(help="Add, change and remove tenants.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The tenant's name.")]
Reserve = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=2**40,
        metavar="TOKENS",
        help="Cache, in each embedded model, that no other tenant can evict.",
    ),
]
Models = Annotated[
    list[str] | None,
    typer.Option(
        "--models",
        "--model",
        metavar="A,B",
        help="The models that it may use: names, `all` (the default) or `none`.",
    ),
]
Contact = Annotated[str | None, typer.Option(help="Who is told of an incident.")]
Cache = Annotated[
    Literal["tenant", "user", "off"] | None,
    typer.Option(
        help="Who shares a cache: the whole tenant (the default), each end user, or nobody."
    ),
]
RequestRate = Annotated[
    str | None, typer.Option("--requests-per-minute", "--rpm", metavar="N|none", help="A quota.")
]
TokenRate = Annotated[
    str | None,
    typer.Option("--tokens-per-minute", "--tpm", metavar="N|none", help="A quota, in and out."),
]
Concurrency = Annotated[str | None, typer.Option(metavar="N|none", help="Requests at once.")]

_QUOTAS = ("requests_per_minute", "tokens_per_minute", "concurrency")


def _quotas(*given: str | None) -> dict[str, int | None]:
    quotas = {}
    for name, text in zip(_QUOTAS, given, strict=True):
        if text is None:
            continue
        if not re.fullmatch("none|[1-9][0-9]{0,14}", text):
            raise SetupError(f"--{name.replace('_', '-')} takes a whole number from 1, or `none`")
        quotas[name] = None if text == "none" else int(text)
    return quotas


def _settings(
    cache_reserve: int | None, models: list[str] | None, contact: str | None, cache: str | None
) -> dict[str, Any]:
    settings: dict[str, Any] = {} if cache_reserve is None else {"cache_reserve": cache_reserve}
    if cache is not None:
        settings["cache"] = cache
    if contact is not None:
        if not contact.isprintable():
            raise SetupError("--contact must be one line of text")
        settings["contact"] = contact or None
    if models:
        names = [name.strip() for given in models for name in given.split(",")]
        if not all(name and name.isprintable() for name in names):
            raise SetupError("--models takes names with commas between them, `all` or `none`")
        settings["models"] = None if names == ["all"] else [] if names == ["none"] else names
    return settings


def _warn_of_unknown_models(store: "Store", config: Path | None, settings: dict[str, Any]) -> None:
    for name in settings.get("models") or []:
        if name not in known_models(store, config):
            print(f"partywall: warning: there is no model {name!r} at present", file=sys.stderr)


@app.command()
def add(
    name: Name,
    cache_reserve: Reserve = None,
    models: Models = None,
    contact: Contact = None,
    cache: Cache = None,
    rpm: RequestRate = None,
    tpm: TokenRate = None,
    concurrency: Concurrency = None,
    data: Data = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Make a tenant and print its first key."""
    settings = _settings(cache_reserve, models, contact, cache) | _quotas(rpm, tpm, concurrency)
    with open_store(data, config) as store:
        key = store.tenants.add(name, **settings)
        _warn_of_unknown_models(store, config, settings)
    text = f"Added the tenant {name}. Its key is shown only this once:\n{key.secret}"
    report({"tenant": name, "key": key.secret, "key_id": key.id}, text, as_json)


def _spell_models(models: list[str] | None) -> str:
    return "all" if models is None else ",".join(models) or "none"


@app.command("list")
def list_tenants(data: Data = None, config: ConfigFile = None, as_json: Json = False) -> None:
    """Show every tenant."""
    with open_store(data, config) as store:
        snapshot = store.tenants.snapshot()
    keys = Counter(tenant.name for tenant in snapshot.tenant_by_digest.values())
    records = [
        {
            "tenant": tenant.name,
            "keys": keys[tenant.name],
            "cache_reserve": tenant.cache_reserve,
            "cache": tenant.cache,
            **{quota: getattr(tenant, quota) for quota in _QUOTAS},
            "created": timestamp(tenant.created),
            "contact": tenant.contact,
            "models": tenant.models if as_json else _spell_models(tenant.models),
        }
        for tenant in snapshot.tenants.values()
    ]
    report_all(records, "There are no tenants. `partywall tenant add NAME` makes one.", as_json)


@app.command("set")
def set_tenant(
    name: Name,
    cache_reserve: Reserve = None,
    models: Models = None,
    contact: Contact = None,
    cache: Cache = None,
    rpm: RequestRate = None,
    tpm: TokenRate = None,
    concurrency: Concurrency = None,
    data: Data = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Change a tenant's settings."""
    settings = _settings(cache_reserve, models, contact, cache) | _quotas(rpm, tpm, concurrency)
    if not settings:
        raise SetupError("there is nothing to set; `partywall tenant set --help` lists settings")
    with open_store(data, config) as store:
        store.tenants.change(name, **settings)
        _warn_of_unknown_models(store, config, settings)
    report({"tenant": name, **settings}, f"Changed the tenant {name}.", as_json)


@app.command()
def purge(name: Name, data: Data = None, config: ConfigFile = None, as_json: Json = False) -> None:
    """Wipe everything that is cached for a tenant."""
    with open_store(data, config) as store:
        store.tenants.purge(name)
    report({"tenant": name, "purged": True}, f"Purged the caches of {name}.", as_json)


@app.command()
def remove(name: Name, data: Data = None, config: ConfigFile = None, as_json: Json = False) -> None:
    """Remove a tenant, with its keys and caches."""
    with open_store(data, config) as store:
        store.tenants.remove(name)
    report({"tenant": name, "removed": True}, f"Removed the tenant {name}.", as_json)
