"""`partywall usage`."""

import csv
import sys
from datetime import datetime
from typing import Annotated

import typer

from partywall.cli.common import ConfigFile, Data, Json, open_store, report_all
from partywall.errors import SetupError


def _day(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(formats=["%Y-%m-%d"], metavar="DAY", help=text)
    return option


def usage(
    tenant: Annotated[str | None, typer.Argument(help="Default: every tenant.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model.")] = None,
    since: Annotated[datetime | None, _day("The first day, in UTC, as 2026-01-31.")] = None,
    until: Annotated[datetime | None, _day("The last day.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV and nothing else.")] = False,
    data: Data = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Show requests and tokens by day, tenant and model."""
    from partywall.store.usage import COLUMNS

    if as_csv and as_json:
        raise SetupError("give --csv or --json, and not both")
    if since and until and since > until:
        raise SetupError("--since is after --until")
    with open_store(data, config) as store:
        first, last = (day.date() if day else None for day in (since, until))
        rows = store.usage.rows(tenant, model, first, last)
        if not rows and tenant is not None and tenant not in store.tenants.snapshot().tenants:
            raise SetupError(f"there is no tenant {tenant!r}; `partywall tenant list` shows them")
    if as_csv:
        (writer := csv.DictWriter(sys.stdout, COLUMNS)).writeheader()
        writer.writerows(rows)
    else:
        report_all(rows, "Nothing was used.", as_json)
