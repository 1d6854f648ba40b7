"""`partywall incident`: prints what AdminService knows of incidents. It changes nothing."""

import json
from datetime import UTC, datetime
from typing import Annotated, Literal

import typer

from partywall.cli.common import AsJson, ConfigFile, Data, admin_service, report, report_all

app = typer.Typer(help="See leaks that were caught, and who was exposed.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(metavar="ID", help="As `incident list` shows it.")]


@app.command("list")
def list_incidents(data: Data = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show every incident."""
    with admin_service(data, config) as admin:
        records = admin.incidents()
    columns = ("id", "model", "state", "opened", "detector")
    shown = records if as_json else [{c: record[c] for c in columns} for record in records]
    report_all(shown, "There are no incidents.", as_json)


@app.command()
def show(name: Id, data: Data = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show what was found, where and when."""
    with admin_service(data, config) as admin:
        record = admin.incident(name)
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
    as_json: AsJson = False,
) -> None:
    """Print the timeline, who may have been exposed, and drafts of notices and a disclosure."""
    from partywall.admin.incident_report import as_html, as_markdown

    start = since.replace(tzinfo=UTC).timestamp() if since else None
    with admin_service(data, config) as admin:
        exposure = admin.incident_report(name, start)
    if as_json or form == "json":
        print(json.dumps(exposure))
    else:
        print(as_html(exposure) if form == "html" else as_markdown(exposure))
