"""`partywall incident`: reads the options, calls AdminService, and prints the result."""

import sys
from datetime import UTC, datetime
from typing import Annotated, Literal

import typer

from partywall.cli.common import (
    AsJson,
    ConfigFile,
    Data,
    admin_service,
    print_json,
    report,
    report_all,
)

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
    lines = (f"{key:<9} {value}" for key, value in record.items() if value)
    report(record, "\n".join(lines), as_json)


@app.command("open")
def open_incident(
    model: Annotated[str, typer.Argument(help="The model's name.")],
    summary: Annotated[str, typer.Option(help="One line.")] = "A leak was reported.",
    since: Annotated[
        datetime | None,
        typer.Option(help="When the fault began, in UTC. Default: when this build first served."),
    ] = None,
    data: Data = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Open an incident by hand, and quarantine the model if it is not yet."""
    with admin_service(data, config) as admin:
        record = admin.open_incident(model, summary, _seconds_of(since))
    text = f"Opened incident {record['id']}. The {record['role']} of {model} is quarantined."
    report(record, text, as_json)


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

    with (
        admin_service(data, config) as admin,
        admin.incident_report(name, _seconds_of(since)) as exposure,
    ):
        for note in exposure["notes"]:
            print(f"partywall: {note}", file=sys.stderr)
        if as_json or form == "json":
            print_json(exposure)
        else:
            sys.stdout.writelines(as_html(exposure) if form == "html" else as_markdown(exposure))


def _seconds_of(time: datetime | None) -> float | None:
    return time.replace(tzinfo=UTC).timestamp() if time else None
