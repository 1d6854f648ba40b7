"""`partywall key`, over AdminService. A key is printed once, when it is made."""

from typing import Annotated

import typer

from partywall.cli.common import AsJson, ConfigFile, Data, admin_service, report, report_all

app = typer.Typer(help="Add and revoke tenants' keys.", no_args_is_help=True)


@app.command()
def add(
    tenant: Annotated[str, typer.Argument(help="The tenant's name.")],
    data: Data = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Give a tenant another key."""
    with admin_service(data, config) as admin:
        key = admin.add_key(tenant)
    text = f"Added {key.id} for {tenant}. The key is shown only this once:\n{key.secret}"
    report({"tenant": tenant, "key": key.secret, "key_id": key.id}, text, as_json)


@app.command("list")
def list_keys(
    tenant: Annotated[str | None, typer.Argument(help="Show only this tenant's.")] = None,
    data: Data = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show the keys' ids. The keys themselves are not stored."""
    with admin_service(data, config) as admin:
        report_all(admin.keys(tenant), "There are no keys.", as_json)


@app.command()
def revoke(
    key: Annotated[str, typer.Argument(help="A key's id, or the key itself.")],
    data: Data = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Stop a key from working."""
    with admin_service(data, config) as admin:
        revoked = admin.revoke_key(key)
    report(revoked, f"Revoked {revoked['key_id']} of {revoked['tenant']}.", as_json)
