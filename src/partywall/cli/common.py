"""Options and output that the commands share."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import platformdirs
import typer

if TYPE_CHECKING:
    from partywall.admin.service import AdminService

Data = Annotated[
    Path | None,
    typer.Option(
        "--data",
        envvar="PARTYWALL_DATA",
        metavar="DIR",
        help="The folder for tenants and keys. Default: your user's data folder.",
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        envvar="PARTYWALL_CONFIG",
        metavar="FILE",
        help="Default: partywall.toml, if the current folder has one.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]

Record = Mapping[str, object]


def data_folder(data: Path | None) -> Path:
    return data.expanduser() if data else platformdirs.user_data_path("partywall")


@contextmanager
def admin_service(data: Path | None, config: Path | None) -> Iterator["AdminService"]:
    from partywall.admin.service import open_admin
    from partywall.config import read_config

    with open_admin(data_folder(data), read_config(config)) as admin:
        yield admin


def report(record: Record, text: str, as_json: bool) -> None:
    print(json.dumps(record) if as_json else text)


def report_all(records: Sequence[Record], if_none: str, as_json: bool) -> None:
    if as_json or not records:
        print(json.dumps(records) if as_json else if_none)
        return
    # Plain columns, which are never cut to a terminal's width and survive a pipe.
    rows = [[name.upper() for name in records[0]]]
    rows += [["-" if value is None else str(value) for value in r.values()] for r in records]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
