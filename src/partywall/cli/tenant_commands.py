"""`partywall tenant`: reads the options, runs the operation, and prints the result."""

import re
import sys
from typing import Annotated, Literal

import typer

from partywall.cli.admin_access import (
    AdminUrl,
    admin_at,
    given,
    models_field,
    or_null,
    spell_models,
    warn_of_unknown_models,
)
from partywall.cli.common import AsJson, ConfigFile, Data, report, report_all
from partywall.errors import SetupError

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
Budget = Annotated[
    str | None,
    typer.Option(
        "--monthly-budget", "--budget", metavar="AMOUNT|none", help="In the prices' currency."
    ),
]


def _quota(name: str, text: str) -> int | None:
    if not re.fullmatch("none|[1-9][0-9]{0,14}", text):
        raise SetupError(f"--{name.replace('_', '-')} takes a whole number from 1, or `none`")
    return None if text == "none" else int(text)


def _settings(
    cache_reserve: int | None,
    models: list[str] | None,
    contact: str | None,
    cache: Cache,
    budget: str | None,
    **quotas: str | None,
) -> dict[str, object]:
    """Only those whose options were given."""
    settings = given(cache_reserve=cache_reserve, cache=cache) | models_field(models)
    settings |= {} if contact is None else {"contact": contact or None}
    settings |= {name: _quota(name, text) for name, text in quotas.items() if text is not None}
    return settings | or_null(monthly_budget=budget)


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
    budget: Budget = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Make a tenant and print its first key."""
    quotas = {"requests_per_minute": rpm, "tokens_per_minute": tpm, "concurrency": concurrency}
    settings = _settings(cache_reserve, models, contact, cache, budget, **quotas)
    with admin_at(admin_url, data, config, create=True) as admin:
        made = admin.ask("add_tenant", name=name, **settings)
        warn_of_unknown_models(admin, settings)
    text = f"Added the tenant {name}. Its key is shown only this once:\n{made['key']}"
    report(made, text, as_json)


@app.command("list")
def list_tenants(
    search: Annotated[
        str | None, typer.Option(help="Only those with this in their name, contact or id.")
    ] = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show every tenant."""
    with admin_at(admin_url, data, config) as admin:
        records = list(admin.rows("list_tenants", **given(search=search)))
    if not as_json:
        records = [record | {"models": spell_models(record["models"])} for record in records]
    if_none = "There are no tenants. `partywall tenant add NAME` makes one."
    report_all(records, "No tenant matches." if search else if_none, as_json)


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
    budget: Budget = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Change a tenant's settings."""
    quotas = {"requests_per_minute": rpm, "tokens_per_minute": tpm, "concurrency": concurrency}
    settings = _settings(cache_reserve, models, contact, cache, budget, **quotas)
    with admin_at(admin_url, data, config) as admin:
        admin.ask("change_tenant", name=name, **settings)
        warn_of_unknown_models(admin, settings)
    report({"tenant": name, **settings}, f"Changed the tenant {name}.", as_json)


@app.command()
def purge(
    name: Name,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Wipe everything that is cached for a tenant."""
    with admin_at(admin_url, data, config) as admin:
        report(admin.ask("purge_tenant", name=name), f"Purged the caches of {name}.", as_json)


@app.command()
def remove(
    name: Name,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Remove a tenant, with its keys and caches."""
    with admin_at(admin_url, data, config) as admin:
        report(admin.ask("remove_tenant", name=name), f"Removed the tenant {name}.", as_json)


@app.command()
def suspend(
    name: Name,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Refuse a tenant's requests, and tell it so. It can still read its account."""
    with admin_at(admin_url, data, config) as admin:
        report(admin.ask("change_tenant", name=name, suspended=True), f"Suspended {name}.", as_json)


@app.command()
def resume(
    name: Name,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Serve a suspended tenant again."""
    with admin_at(admin_url, data, config) as admin:
        report(admin.ask("change_tenant", name=name, suspended=False), f"Resumed {name}.", as_json)


@app.command()
def erase(
    name: Annotated[str, typer.Argument(help="An id, or a name: all who have had it are erased.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Remove a tenant, and erase its name, contact, labels and notices for good."""
    if sys.stdin.isatty() and not yes:
        typer.confirm(f"Erase {name}? This cannot be undone.", abort=True, err=True)
    with admin_at(admin_url, data, config) as admin:
        erased = admin.ask("erase_tenant", name=name)
    text = (
        f"Erased {name}. Its usage and ledger entries remain, under {', '.join(erased['erased'])}."
    )
    if left := erased["ledger_entries_with_its_name"]:
        text += (
            f"\n{left} entries that an earlier release wrote have its name, until they are pruned."
        )
    report(erased, text, as_json)
