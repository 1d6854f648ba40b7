"""`partywall tenant`."""

from collections import Counter
from typing import Annotated

import typer

from partywall.cli.common import ConfigFile, Data, Json, open_tenants, report, report_all, timestamp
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


@app.command()
def add(
    name: Name,
    cache_reserve: Reserve = None,
    data: Data = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Make a tenant and print its first key."""
    with open_tenants(data, config) as tenants:
        key = tenants.add(name, cache_reserve or 0)
    text = f"Added the tenant {name}. Its key is shown only this once:\n{key.secret}"
    report({"tenant": name, "key": key.secret, "key_id": key.id}, text, as_json)


@app.command("list")
def list_tenants(data: Data = None, config: ConfigFile = None, as_json: Json = False) -> None:
    """Show every tenant."""
    with open_tenants(data, config) as tenants:
        snapshot = tenants.snapshot()
    keys = Counter(tenant.name for tenant in snapshot.tenant_by_digest.values())
    records = [
        {
            "tenant": tenant.name,
            "keys": keys[tenant.name],
            "cache_reserve": tenant.cache_reserve,
            "created": timestamp(tenant.created),
        }
        for tenant in snapshot.tenants.values()
    ]
    report_all(records, "There are no tenants. `partywall tenant add NAME` makes one.", as_json)


@app.command("set")
def set_tenant(
    name: Name,
    cache_reserve: Reserve = None,
    data: Data = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Change a tenant's settings."""
    if cache_reserve is None:
        raise SetupError("there is nothing to set; give --cache-reserve")
    with open_tenants(data, config) as tenants:
        tenants.set_reserve(name, cache_reserve)
    text = f"The tenant {name} has a cache reserve of {cache_reserve} tokens."
    report({"tenant": name, "cache_reserve": cache_reserve}, text, as_json)


@app.command()
def purge(name: Name, data: Data = None, config: ConfigFile = None, as_json: Json = False) -> None:
    """Wipe everything that is cached for a tenant."""
    with open_tenants(data, config) as tenants:
        tenants.purge(name)
    report({"tenant": name, "purged": True}, f"Purged the caches of {name}.", as_json)


@app.command()
def remove(name: Name, data: Data = None, config: ConfigFile = None, as_json: Json = False) -> None:
    """Remove a tenant, with its keys and caches."""
    with open_tenants(data, config) as tenants:
        tenants.remove(name)
    report({"tenant": name, "removed": True}, f"Removed the tenant {name}.", as_json)
