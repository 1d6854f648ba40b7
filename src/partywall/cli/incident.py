"""`partywall incident`."""

import json
from datetime import UTC, datetime
from typing import Annotated, Literal

import typer

from partywall.cli.common import ConfigFile, Data, Json, open_store, report, report_all

app = typer.Typer(help="See leaks that were caught, and who was exposed.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(metavar="ID", help="As `incident list` shows it.")]


@app.command("list")
def list_incidents(data: Data = None, config: ConfigFile = None, as_json: Json = False) -> None:
    """Show every incident."""
    from partywall.watch.exposure import describe

    with open_store(data, config) as store:
        records = list(map(describe, store.models.incidents()))
    columns = ("id", "model", "state", "opened", "detector")
    shown = records if as_json else [{c: record[c] for c in columns} for record in records]
    report_all(shown, "There are no incidents.", as_json)


@app.command()
def show(name: Id, data: Data = None, config: ConfigFile = None, as_json: Json = False) -> None:
    """Show what was found, where and when."""
    from partywall.watch.exposure import describe

    with open_store(data, config) as store:
        record = describe(store.models.incident(name))
    lines = (f"{key:<10}{value}" for key, value in record.items() if value)
    report(record, "\n".join(lines), as_json)


@app.command("report")
def report_exposure(
    name: Id,
    form: Annotated[Literal["markdown", "html", "json"], typer.Option("--format")] = "markdown",
    since: Annotated[
        datetime | None, typer.Option(help="Open the window at this earlier time, in UTC.")
    ] = None,
    data: Data = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Print the timeline, who may have been exposed, and drafts of notices and a disclosure."""
    from partywall.watch.exposure import exposure_report
    from partywall.watch.reporting import as_html, as_markdown, with_drafts

    start = since.replace(tzinfo=UTC).timestamp() if since else None
    with open_store(data, config) as store:
        exposure = with_drafts(exposure_report(store, store.models.incident(name), start))
    if as_json or form == "json":
        print(json.dumps(exposure))
    else:
        print(as_html(exposure) if form == "html" else as_markdown(exposure))
