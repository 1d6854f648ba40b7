"""`partywall incident`: reads the options, runs the operation, and prints the result."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer

from partywall.cli.admin_access import AdminUrl, admin_at, given, print_document
from partywall.cli.common import AsJson, ConfigFile, Data, report, report_all
from partywall.errors import SetupError
from partywall.files import read_text, typed_path
from partywall.json_values import Json

app = typer.Typer(help="See leaks that were caught, and who was exposed.", no_args_is_help=True)

Id = Annotated[str, typer.Argument(metavar="ID", help="As `incident list` shows it.")]
Message = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Text for every notice: the cause and the fix, and no name."),
]


@app.command("list")
def list_incidents(
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show every incident."""
    with admin_at(admin_url, data, config) as admin:
        records = list(admin.rows("list_incidents"))
    columns = ("id", "model", "state", "opened", "detector")
    shown = records if as_json else [{c: record[c] for c in columns} for record in records]
    report_all(shown, "There are no incidents.", as_json)


@app.command()
def show(
    name: Id,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show what was found, where and when."""
    with admin_at(admin_url, data, config) as admin:
        record = admin.ask("show_incident", id=name)
    lines = (f"{key:<9} {value}" for key, value in record.items() if value)
    report(record, "\n".join(lines), as_json)


@app.command("open")
def open_incident(
    model: Annotated[str, typer.Argument(help="The model's name.")],
    summary: Annotated[str, typer.Option(help="One line.")] = "A leak was reported.",
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="When the fault began, in UTC. Default: when this build first served.",
        ),
    ] = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Open an incident by hand, and quarantine the model if it is not yet."""
    with admin_at(admin_url, data, config) as admin:
        record = admin.ask("open_incident", model=model, summary=summary, since=since)
    text = f"Opened incident {record['id']}. The {record['role']} of {model} is quarantined."
    report(record, text, as_json)


@app.command("report")
def report_exposure(
    name: Id,
    form: Annotated[Literal["markdown", "html", "json"], typer.Option("--format")] = "markdown",
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Open the window at this earlier time, in UTC."),
    ] = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Print the timeline, who may have been exposed, and drafts of notices and a disclosure."""
    form = "json" if as_json else form
    with admin_at(admin_url, data, config) as admin:
        print_document(
            admin.document("report_incident", id=name, format=form, **given(since=since))
        )
    print(end="\n" * (form == "json"))


@app.command()
def window(
    name: Id,
    since: Annotated[str, typer.Option(metavar="TIME", help="When the fault began, in UTC.")],
    reason: Annotated[str, typer.Option(help="How that is known. The ledger keeps it.")],
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Default: when it was contained.")
    ] = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Set the time in which requests count as exposed, to be wider or narrower."""
    with admin_at(admin_url, data, config) as admin:
        record = admin.ask("set_window", id=name, since=since, until=until, reason=reason)
    ends = record["window"]
    report(record, f"It runs from {ends['since']} to {ends['until'] or 'containment'}.", as_json)


@app.command()
def notices(
    name: Id,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    message: Message = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Write each exposed tenant's notice, with its list of requests, to a file of its own."""
    folder = typed_path(out)
    # A notice from an earlier, wider window could be sent by mistake.
    if any(folder.glob("*")):
        raise SetupError(f"{folder} is not empty; give a new folder")
    with admin_at(admin_url, data, config) as admin:
        drafts = admin.document("draft_notices", id=name, message=_text_of(message))
        written = [_write(json.loads(line), folder) for line in _lines_in(drafts.pieces)]
    report_all(written, "No tenant has a request in the window.", as_json)


@app.command()
def publish(
    name: Id,
    message: Message = None,
    tenant: Annotated[
        list[str] | None, typer.Option(help="Only this one; repeat it for more. Default: all.")
    ] = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show each exposed tenant its notice, at /v1/account/notices, and record that."""
    with admin_at(admin_url, data, config) as admin:
        done = admin.ask(
            "publish_notices", id=name, message=_text_of(message), tenants=tenant or None
        )
    lines = [f"Published {one['id']} to {one['tenant']}." for one in done["published"]]
    lines += [f"{one['tenant']} has been removed, so tell it yourself." for one in done["removed"]]
    report(done, "\n".join(lines) or "No tenant has a request in the window.", as_json)


def _text_of(message: Path | None) -> str:
    return read_text(typed_path(message)) if message else ""


def _lines_in(pieces: Iterable[str]) -> Iterator[str]:
    begun: list[str] = []
    for piece in pieces:
        *ends, rest = piece.split("\n")
        for end in ends:
            yield "".join([*begun, end])
            begun = []
        begun.append(rest)


def _write(draft: Json, folder: Path) -> Json:
    # With its id, since a name may have had two holders, or differ from another only in case.
    stem = re.sub(r"[^\w.-]", "_", f"{draft['tenant']}.{draft['tenant_id']}")
    file = folder / f"{stem}.txt"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_text(draft["text"], encoding="utf-8")
    except OSError as error:
        raise SetupError(f"cannot write {file}: {error.strerror}") from error
    return {"tenant": draft["tenant"], "contact": draft["contact"], "file": str(file)}
