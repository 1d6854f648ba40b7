"""`partywall ledger`."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from partywall.cli.common import ConfigFile, Data, Json, open_store, report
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
    as_json: Json = False,
) -> None:
    """Check every hash and signature. The exit status is 0 if it is intact, and 1 if altered."""
    from partywall.config import read_config
    from partywall.store.ledger_check import AlteredError, UnknownKeyError, check_ledger

    saved = None if head is None else _parse_head(head)
    with open_store(data, config) as store:
        try:
            count = check_ledger(store.ledger, [store.ledger.public_key, *(key or [])], saved)
        except AlteredError as error:
            # With a shared database, that is more likely another gateway than a forger.
            if isinstance(error, UnknownKeyError) and read_config(config).database:
                raise SetupError(f"the ledger cannot be checked: {error}") from None
            report({"intact": False, "cause": str(error)}, f"ALTERED: {error}.", as_json)
            raise typer.Exit(1) from None
    report({"intact": True, "entries": count}, f"Intact: {count} entries.", as_json)


@app.command()
def head(data: Data = None, config: ConfigFile = None, as_json: Json = False) -> None:
    """Print the latest entry's number and hash. Keep it elsewhere, to catch a cut tail."""
    with open_store(data, config) as store:
        text, key = "{}:{}".format(*store.ledger.head()), store.ledger.public_key
    report({"head": text, "public_key": key}, text, as_json)


@app.command()
def export(data: Data = None, config: ConfigFile = None, as_json: Json = False) -> None:
    """Print every entry as stored: one JSON object a line, or with --json, one array."""
    with open_store(data, config) as store:
        lines = (json.dumps(dict(row._mapping)) for row in store.ledger.rows())
        for line in [f"[{','.join(lines)}]"] if as_json else lines:
            print(line)
