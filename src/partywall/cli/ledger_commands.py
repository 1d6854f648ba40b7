"""`partywall ledger`, over AdminService. It exits with 1 only for a ledger that was altered."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from partywall.cli.common import AsJson, ConfigFile, Data, admin_service, print_json, report
from partywall.errors import SetupError
from partywall.files import read_text

app = typer.Typer(help="Check and export the record of what happened.", no_args_is_help=True)


def _parse_head(given: str) -> tuple[int, str]:
    text = given if re.search("[0-9a-f]{64}", given) else read_text(Path(given))
    if not (match := re.search(r"(\d+):([0-9a-f]{64})", text)):
        raise SetupError(
            "--head takes what `partywall ledger head` printed, or a file that holds it"
        )
    return int(match[1]), match[2]


@app.command()
def verify(
    head: Annotated[str | None, typer.Option(help="An earlier `ledger head`, or its file.")] = None,
    key: Annotated[list[str] | None, typer.Option(help="Another gateway's public key.")] = None,
    data: Data = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Check every hash and signature. The exit status is 0 if it is intact, and 1 if altered."""
    saved = None if head is None else _parse_head(head)
    with admin_service(data, config) as admin:
        result = admin.verify_ledger(key or [], saved)
    if not result["intact"]:
        report(result, f"ALTERED: {result['cause']}.", as_json)
        raise typer.Exit(1)
    report(result, f"Intact: {result['entries']} entries.", as_json)


@app.command()
def head(data: Data = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Print the latest entry's number and hash. Keep it elsewhere, to catch a cut tail."""
    with admin_service(data, config) as admin:
        latest = admin.ledger_head()
    report(latest, latest["head"], as_json)


@app.command()
def export(data: Data = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Print every entry as stored: one JSON object a line, or with --json, one array."""
    with admin_service(data, config) as admin:
        if as_json:
            print_json(admin.ledger_rows())
        else:
            for row in admin.ledger_rows():
                print(json.dumps(row))
