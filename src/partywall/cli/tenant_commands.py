"""`partywall tenant`: reads the options, calls AdminService, and prints the result."""

import re
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from partywall.cli.common import AsJson, ConfigFile, Data, admin_service, report, report_all
from partywall.errors import SetupError

if TYPE_CHECKING:
    from partywall.admin.service import AdminService, TenantSettings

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


def _quota(flag: str, text: str) -> int | None:
    if not re.fullmatch("none|[1-9][0-9]{0,14}", text):
        raise SetupError(f"--{flag} takes a whole number from 1, or `none`")
    return None if text == "none" else int(text)


def _model_names(given: list[str]) -> list[str] | None:
    names = [name.strip() for one in given for name in one.split(",")]
    if not all(name and name.isprintable() for name in names):
        raise SetupError("--models takes names with commas between them, `all` or `none`")
    if names == ["all"]:
        return None
    return [] if names == ["none"] else names


def _settings(
    cache_reserve: int | None,
    models: list[str] | None,
    contact: str | None,
    cache: Cache,
    rpm: str | None,
    tpm: str | None,
    concurrency: str | None,
) -> "TenantSettings":
    """Only those whose options were given."""
    settings: TenantSettings = {}
    if cache_reserve is not None:
        settings["cache_reserve"] = cache_reserve
    if cache is not None:
        settings["cache"] = cache
    if contact is not None:
        settings["contact"] = contact or None
    if models:
        settings["models"] = _model_names(models)
    if rpm is not None:
        settings["requests_per_minute"] = _quota("requests-per-minute", rpm)
    if tpm is not None:
        settings["tokens_per_minute"] = _quota("tokens-per-minute", tpm)
    if concurrency is not None:
        settings["concurrency"] = _quota("concurrency", concurrency)
    return settings


def _warn_of_unknown_models(admin: "AdminService", settings: "TenantSettings") -> None:
    for name in settings.get("models") or []:
        if name not in admin.models():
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
    as_json: AsJson = False,
) -> None:
    """Make a tenant and print its first key."""
    settings = _settings(cache_reserve, models, contact, cache, rpm, tpm, concurrency)
    with admin_service(data, config, create=True) as admin:
        key = admin.add_tenant(name, settings)
        _warn_of_unknown_models(admin, settings)
    text = f"Added the tenant {name}. Its key is shown only this once:\n{key.secret}"
    report({"tenant": name, "key": key.secret, "key_id": key.id}, text, as_json)


def _spell_models(models: list[str] | None) -> str:
    return "all" if models is None else ",".join(models) or "none"


@app.command("list")
def list_tenants(data: Data = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show every tenant."""
    with admin_service(data, config) as admin:
        records = admin.tenants()
    if not as_json:
        records = [record | {"models": _spell_models(record["models"])} for record in records]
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
    as_json: AsJson = False,
) -> None:
    """Change a tenant's settings."""
    settings = _settings(cache_reserve, models, contact, cache, rpm, tpm, concurrency)
    with admin_service(data, config) as admin:
        admin.change_tenant(name, settings)
        _warn_of_unknown_models(admin, settings)
    report({"tenant": name, **settings}, f"Changed the tenant {name}.", as_json)


@app.command()
def purge(
    name: Name, data: Data = None, config: ConfigFile = None, as_json: AsJson = False
) -> None:
    """Wipe everything that is cached for a tenant."""
    with admin_service(data, config) as admin:
        admin.purge_tenant(name)
    report({"tenant": name, "purged": True}, f"Purged the caches of {name}.", as_json)


@app.command()
def remove(
    name: Name, data: Data = None, config: ConfigFile = None, as_json: AsJson = False
) -> None:
    """Remove a tenant, with its keys and caches."""
    with admin_service(data, config) as admin:
        admin.remove_tenant(name)
    report({"tenant": name, "removed": True}, f"Removed the tenant {name}.", as_json)
