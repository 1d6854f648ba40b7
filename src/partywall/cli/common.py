"""Options and output that the commands share."""

import json
import sys
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import platformdirs
import typer

from partywall.files import typed_path
from partywall.json_stream import json_pieces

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
MonthOption = Annotated[
    str | None,
    typer.Option("--month", metavar="MONTH", help="As 2026-12, in UTC. Default: this one."),
]

Record = Mapping[str, object]

_ROWS_THAT_SET_WIDTHS = 10_000


def data_folder(data: Path | None) -> Path:
    return typed_path(data) if data else platformdirs.user_data_path("partywall")


def report(record: Record, text: str, as_json: bool) -> None:
    print(json.dumps(record) if as_json else text)


def print_json(value: object) -> None:
    sys.stdout.writelines(chain(json_pieces(value), "\n"))


def report_all(records: Iterable[Record], if_none: str, as_json: bool) -> None:
    if as_json:
        print_json(records)
        return
    rest = iter(records)
    if not (first := list(islice(rest, _ROWS_THAT_SET_WIDTHS))):
        print(if_none)
        return
    # Plain columns, which are never cut to a terminal's width and survive a pipe.
    rows = [[name.upper() for name in first[0]], *map(_cells_of, first)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in chain(rows, map(_cells_of, rest)):
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _cells_of(record: Record) -> list[str]:
    return ["-" if value is None else str(value) for value in record.values()]
