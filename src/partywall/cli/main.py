"""The entry point. Whatever stops a command from running ends as one line and status 2."""

import gc
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from partywall.cli import (
    audit_command,
    backup_commands,
    billing_commands,
    credential_commands,
    drill_command,
    evidence_commands,
    incident_commands,
    key_commands,
    lab_command,
    ledger_commands,
    model_commands,
    reload_command,
    serve_command,
    status_command,
    tenant_commands,
    verify_command,
)
from partywall.errors import SetupError

COULD_NOT_RUN = 2
_OBJECTS_BETWEEN_COLLECTIONS = 20_000

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(serve_command.serve)
app.command()(status_command.status)
app.command()(reload_command.reload)
app.command()(audit_command.audit)
app.command()(verify_command.verify)
app.command()(billing_commands.usage)
app.command()(billing_commands.statement)
app.command()(backup_commands.backup)
app.command()(backup_commands.restore)
app.command()(drill_command.drill)
app.command()(lab_command.lab)
app.add_typer(tenant_commands.app, name="tenant")
app.add_typer(key_commands.app, name="key")
app.add_typer(credential_commands.app, name="credential")
app.add_typer(model_commands.app, name="model")
app.add_typer(incident_commands.app, name="incident")
app.add_typer(ledger_commands.app, name="ledger")
app.add_typer(evidence_commands.app, name="evidence")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"partywall {version('partywall')}")
        raise typer.Exit


@app.callback()
def _partywall(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """LLM serving in which one customer's prompt cannot reach another."""


def main() -> None:
    # Imports make many objects and no garbage. And NumPy's own threads would only spin.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        app(prog_name="partywall")
    except SetupError as error:
        print(f"partywall: {error}", file=sys.stderr)
        sys.exit(COULD_NOT_RUN)
