"""`partywall model`: reads the options, runs the operation, and prints the result."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from partywall.admin.restore import SECONDS_TO_RESTORE, describe_restore
from partywall.cli.admin_access import AdminUrl, admin_at
from partywall.cli.common import AsJson, ConfigFile, Data, report, report_all
from partywall.json_values import Json
from partywall.lifecycle.descriptions import drain_of, retirement_of, succession_of

app = typer.Typer(
    help="See models' states, and drain, switch, quarantine or restore them.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(help="The model's name.")]


def _notes(model: Json) -> Iterator[str]:
    for incident in model.get("closed_by", []):
        yield f"{model['name']}: all requests are refused, for incident {incident} in the gateway"
    for role, status in model["roles"].items():
        where = f"{model['name']}, {role} on {status['runtime']}"
        if role != model["role"]:
            yield f"{where}: {status['state']}"
        if status["cause"] and not status["replicas"]:
            yield f"{where}: {status['cause']}"
        for replica in status["replicas"]:
            # A gateway of an earlier release does not say.
            if replica["state"] == "serving" and "protection" in replica:
                yield f"{where}, {replica['url']}: {replica['protection']}"
            if drain := drain_of(replica):
                yield f"{where}, {replica['url']}: {drain}"
            if replica["cause"]:
                yield f"{where}, {replica['url']}: {replica['cause']}"
            for warning in replica["warnings"]:
                yield f"{where}, {replica['url']}: warning: {warning}"
    for successor in model.get("successors", []):
        yield f"{model['name']}: {succession_of(successor)}"
    for retiring in model.get("retiring", []):
        yield f"{model['name']}: {retirement_of(retiring)}"
    if len(set(model["gateways"].values())) > 1:
        for gateway, state in model["gateways"].items():
            yield f"{model['name']} is {state} on {gateway}"


@app.command("list")
def list_models(
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show each model's state and protection, and which replicas are draining or not serving."""
    with admin_at(admin_url, data, config) as admin:
        records = list(admin.rows("list_models"))
    columns = ("name", "runtime", "state", "protection", "context", "task")
    shown = records if as_json else [{c: r.get(c) or None for c in columns} for r in records]
    report_all(shown, "No server is running, and the config lists no models.", as_json)
    if not as_json and (notes := [note for record in records for note in _notes(record)]):
        print("", *notes, sep="\n")


@app.command()
def switch(
    name: Name,
    to: Annotated[
        str | None,
        typer.Option(help="primary, fallback or a runtime's name. Default: the one not in use."),
    ] = None,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Send a model's new requests to its other runtime. Those under way finish where they are."""
    with admin_at(admin_url, data, config) as admin:
        record = admin.ask("switch_model", name=name, to=to)
    report(record, f"{name} now runs on its {record['role']}, {record['runtime']}.", as_json)


@app.command()
def drain(
    name: Name,
    replica: Annotated[str, typer.Option(metavar="URL", help="As `model list` shows it.")],
    undo: Annotated[bool, typer.Option("--undo", help="Put it back.")] = False,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Send a replica no new requests, from any gateway. Those under way finish."""
    with admin_at(admin_url, data, config) as admin:
        record = admin.ask("drain_replica", name=name, replica=replica, draining=not undo)
    report(record, f"{'Stopped' if undo else 'Began'} draining {record['replica']}.", as_json)


@app.command()
def quarantine(
    name: Name,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Stop the runtime that serves a model, on every gateway. A fallback takes over."""
    with admin_at(admin_url, data, config) as admin:
        record = admin.ask("quarantine_model", name=name)
    report(record, f"Quarantined the {record['role']} runtime of {name}.", as_json)


@app.command()
def restore(
    name: Name,
    timeout: Annotated[
        int, typer.Option(min=1, help="Seconds to wait for the probes.")
    ] = SECONDS_TO_RESTORE,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Probe a quarantined model, and serve it again if it passes. If not, the exit status is 1."""
    with admin_at(admin_url, data, config) as admin:
        if sys.stderr.isatty():
            print(f"Probing {name}...", file=sys.stderr)
        record = admin.ask("restore_model", name=name, timeout=timeout)
    report(record, describe_restore(record), as_json)
    raise typer.Exit(0 if record["restored"] else 1)
