"""`partywall credential`. A credential's key is printed once, when it is made."""

from typing import Annotated, Literal

import typer

from partywall.cli.admin_access import AdminUrl, admin_at
from partywall.cli.common import AsJson, ConfigFile, Data, report, report_all

app = typer.Typer(help="Add and revoke credentials for the admin port.", no_args_is_help=True)


@app.command()
def add(
    name: Annotated[str, typer.Argument(help="Whose it is. The ledger records this.")],
    role: Annotated[Literal["admin", "viewer", "metrics"], typer.Option(help="What it may do.")],
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Make a credential, and print its key."""
    with admin_at(admin_url, data, config) as admin:
        made = admin.ask("add_credential", name=name, role=role)
    report(made, f"Added {made['id']}. Its key is shown only this once:\n{made['key']}", as_json)


@app.command("list")
def list_credentials(
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show every credential."""
    with admin_at(admin_url, data, config) as admin:
        report_all(admin.rows("list_credentials"), "There are no credentials.", as_json)


@app.command()
def revoke(
    credential: Annotated[str, typer.Argument(metavar="ID", help="As `credential list` shows it.")],
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Stop a credential from working."""
    with admin_at(admin_url, data, config) as admin:
        revoked = admin.ask("revoke_credential", id=credential)
    report(revoked, f"Revoked {revoked['id']}, of {revoked['name']}.", as_json)
