"""`partywall model`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from partywall.cli.common import ConfigFile, Data, Json, open_store, report, report_all
from partywall.errors import SetupError

if TYPE_CHECKING:
    from partywall.store.store import Store

app = typer.Typer(
    help="See models' states, and switch, quarantine or restore them.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(help="The model's name.")]
Record = dict[str, Any]


def known_models(store: "Store", config: Path | None) -> dict[str, Record]:
    """What the running gateways say, and then whatever else the config lists."""
    from partywall.config import read_config

    models: dict[str, Record] = {}
    for gateway, records in store.fleet.reports().items():
        for record in records:
            merged = models.setdefault(record["name"], {**record, "gateways": {}})
            merged["gateways"][gateway] = record["state"]
    for name, model in read_config(config).models.items():
        stopped = {"name": name, "runtime": model.runtime, "state": "stopped", "context": None}
        if store.models.settings(name).quarantined:
            stopped["state"] = "quarantined"
        models.setdefault(name, stopped | {"cause": None, "roles": {}, "gateways": {}})
    return models


def _notes(record: Record) -> list[str]:
    notes = []
    for role, status in record["roles"].items():
        where = f"{record['name']}, {role} on {status['runtime']}"
        notes += [f"{where}: {status['state']}"] * (role != record["role"])
        notes += [f"{where}: {status['cause']}"] * bool(status["cause"] and not status["replicas"])
        for replica in status["replicas"]:
            notes += [f"{where}, {replica['url']}: {replica['cause']}"] * bool(replica["cause"])
            notes += [f"{where}, {replica['url']}: warning: {text}" for text in replica["warnings"]]
    if len(set(record["gateways"].values())) > 1:
        notes += [f"{record['name']} is {state} on {g}" for g, state in record["gateways"].items()]
    return notes


@app.command("list")
def list_models(data: Data = None, config: ConfigFile = None, as_json: Json = False) -> None:
    """Show each model's state, and why any replica is not serving."""
    with open_store(data, config) as store:
        records = list(known_models(store, config).values())
    columns = ("name", "runtime", "state", "context")
    shown = records if as_json else [{c: r[c] or None for c in columns} for r in records]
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
    as_json: Json = False,
) -> None:
    """Send a model's new requests to its other runtime. Those under way finish where they are."""
    with open_store(data, config) as store:
        views = store.fleet.views_of(name)
        if not views:
            raise SetupError(f"no running server has a model {name!r}; see `partywall model list`")
        role = _wanted_role(next(iter(views.values())), to)
        for gateway, record in views.items():
            status = record["roles"].get(role, {"state": "not configured", "cause": None})
            if status["state"] != "serving":
                cause = f": {status['cause']}" if status["cause"] else ""
                raise SetupError(f"on {gateway}, the {role} of {name} is {status['state']}{cause}")
        store.models.prefer(name, role)
    record = {"name": name, "role": role, "runtime": status["runtime"]}
    report(record, f"{name} now runs on its {role}, {status['runtime']}.", as_json)


def _wanted_role(record: Record, to: str | None) -> str:
    roles: dict[str, Record] = record["roles"]
    if len(roles) == 1:
        raise SetupError(f"{record['name']} has no other runtime; give it a fallback in the config")
    matching = [role for role, status in roles.items() if to in (None, role, status["runtime"])]
    if not matching:
        choices = " or ".join(f"{role} ({status['runtime']})" for role, status in roles.items())
        raise SetupError(f"--to must be {choices}")
    return min(matching, key=lambda role: role == record["role"])


@app.command()
def quarantine(
    name: Name, data: Data = None, config: ConfigFile = None, as_json: Json = False
) -> None:
    """Stop the runtime that serves a model, on every gateway. A fallback takes over."""
    with open_store(data, config) as store:
        if (record := known_models(store, config).get(name)) is None:
            raise SetupError(f"there is no model {name!r}; see `partywall model list`")
        role = record.get("role") or store.models.settings(name).preferred
        store.models.quarantine(name, role)
    text = f"Quarantined the {role} runtime of {name}."
    report({"name": name, "role": role, "state": "quarantined"}, text, as_json)


@app.command()
def restore(
    name: Name, data: Data = None, config: ConfigFile = None, as_json: Json = False
) -> None:
    """Probe a quarantined model, and serve it again if it passes. If not, the exit status is 1."""
    from partywall.watch import restore

    with open_store(data, config) as store:
        if sys.stderr.isatty():
            print(f"Probing {name}...", file=sys.stderr)
        problem = restore.restore(store, name)
    text = f"{name} stays quarantined: {problem}" if problem else f"{name} passed, and is restored."
    report({"name": name, "restored": not problem, "cause": problem}, text, as_json)
    raise typer.Exit(1 if problem else 0)
