"""`partywall key`."""

from typing import TYPE_CHECKING, Annotated

import typer

from partywall.cli.common import (
    ConfigFile,
    Data,
    Json,
    Record,
    open_store,
    report,
    report_all,
    timestamp,
)

if TYPE_CHECKING:
    from partywall.store.tenants import Key

app = typer.Typer(help="Add and revoke tenants' keys.", no_args_is_help=True)


def _record(key: "Key") -> Record:
    return {
        "key_id": key.id,
        "tenant": key.tenant,
        "created": timestamp(key.created),
        "revoked": timestamp(key.revoked),
    }


@app.command()
def add(
    tenant: Annotated[str, typer.Argument(help="The tenant's name.")],
    data: Data = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Give a tenant another key."""
    with open_store(data, config) as store:
        key = store.tenants.add_key(tenant)
    text = f"Added {key.id} for {tenant}. The key is shown only this once:\n{key.secret}"
    report({"tenant": tenant, "key": key.secret, "key_id": key.id}, text, as_json)


@app.command("list")
def list_keys(
    tenant: Annotated[str | None, typer.Argument(help="Show only this tenant's.")] = None,
    data: Data = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Show the keys' ids. The keys themselves are not stored."""
    with open_store(data, config) as store:
        report_all(list(map(_record, store.tenants.keys(tenant))), "There are no keys.", as_json)


@app.command()
def revoke(
    key: Annotated[str, typer.Argument(help="A key's id, or the key itself.")],
    data: Data = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Stop a key from working."""
    with open_store(data, config) as store:
        revoked = store.tenants.revoke_key(key)
    report(_record(revoked), f"Revoked {revoked.id} of {revoked.tenant}.", as_json)
