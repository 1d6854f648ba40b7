"""`partywall ledger`. It exits with 1 only for a ledger that was altered."""

import json
import re
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from partywall.cli.admin_access import AdminUrl, admin_at, given
from partywall.cli.common import AsJson, ConfigFile, Data, print_json, report, report_all
from partywall.errors import SetupError
from partywall.files import read_text
from partywall.json_values import Json
from partywall.times import when

_A_TIME = "As 2026-12-31T09:30:00Z, or a day."

app = typer.Typer(help="Check and export the record of what happened.", no_args_is_help=True)


def _parse_head(given: str) -> str:
    text = given if re.search("[0-9a-f]{64}", given) else read_text(Path(given))
    if not (match := re.search(r"(\d+):([0-9a-f]{64})", text)):
        raise SetupError(
            "--head takes what `partywall ledger head` printed, or a file that holds it"
        )
    return match[0]


@app.command()
def verify(
    head: Annotated[str | None, typer.Option(help="An earlier `ledger head`, or its file.")] = None,
    key: Annotated[list[str] | None, typer.Option(help="Another gateway's public key.")] = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Check every hash and signature. The exit status is 0 if it is intact, and 1 if altered."""
    saved = None if head is None else _parse_head(head)
    with admin_at(admin_url, data, config) as admin:
        result = admin.ask("verify_ledger", key=key or [], head=saved)
    if not result["intact"]:
        report(result, f"ALTERED: {result['cause']}.", as_json)
        raise typer.Exit(1)
    report(result, f"Intact: {result['entries']} entries.", as_json)


@app.command()
def head(
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Print the latest entry's number and hash. Keep it elsewhere, to catch a cut tail."""
    with admin_at(admin_url, data, config) as admin:
        latest = admin.ask("ledger_head")
    report(latest, latest["head"], as_json)


@app.command()
def export(
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Print every entry as stored: one JSON object a line, or with --json, one array."""
    with admin_at(admin_url, data, config) as admin:
        if as_json:
            print_json(admin.rows("export_ledger"))
        else:
            for row in admin.rows("export_ledger"):
                print(json.dumps(row))


@app.command()
def search(
    text: Annotated[str | None, typer.Argument(help="Such as a model, or a request's id.")] = None,
    kind: Annotated[str | None, typer.Option(help="Such as request, probe or admin.")] = None,
    tenant: Annotated[str | None, typer.Option(help="A name or an id.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help=_A_TIME)] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help=_A_TIME)] = None,
    limit: Annotated[int, typer.Option(min=1, max=2**40, help="The most to print.")] = 50,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show the entries that match, newest first."""
    wanted = given(text=text, kind=kind, tenant=tenant, since=since, until=until)
    with admin_at(admin_url, data, config) as admin:
        rows = islice(admin.rows("search_ledger", **wanted), limit)
        report_all(rows if as_json else map(_as_a_line, rows), "No entry matches.", as_json)


def _as_a_line(entry: Json) -> Json:
    head = {"number": entry["number"], "time": when(entry["time_ms"] / 1000)}
    return head | {name: entry.get(name) for name in ("kind", "tenant", "details")}


@app.command()
def changes(
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, from what to what."""
    with admin_at(admin_url, data, config) as admin:
        records = admin.rows("list_changes")
        report_all(records if as_json else map(_in_brief, records), "Nothing was changed.", as_json)


def _in_brief(record: Json) -> Json:
    changed = record.get("changes") or {}
    if isinstance(changed, dict):
        ends = {name: map(json.dumps, (one["from"], one["to"])) for name, one in changed.items()}
        words = [f"{name}: {' -> '.join(pair)}" for name, pair in ends.items()]
    else:  # a reload's
        words = [one["change"] for one in changed]
    subjects = (record.get(name) for name in ("tenant", "key_id", "credential", "model", "gateway"))
    return {
        **{name: record.get(name) for name in ("time", "by", "action")},
        "of": " ".join(filter(None, subjects)),
        "changes": "; ".join(words) or None,
    }
