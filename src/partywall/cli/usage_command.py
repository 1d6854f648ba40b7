"""`partywall usage`, over AdminService. The table, the JSON and the CSV have the same rows."""

import csv
import re
import sys
from datetime import datetime
from typing import Annotated

import typer

from partywall.cli.common import AsJson, ConfigFile, Data, admin_service, report_all
from partywall.errors import SetupError

# Programs that make bills match these as they are.
_PLAIN_MODEL_NAME = re.compile(r"@[\w./-]+")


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
    as_json: AsJson = False,
) -> None:
    """Show requests and tokens by day, tenant and model."""
    from partywall.admin.service import USAGE_COLUMNS

    if as_csv and as_json:
        raise SetupError("give --csv or --json, and not both")
    if since and until and since > until:
        raise SetupError("--since is after --until")
    with admin_service(data, config) as admin:
        first, last = (day.date() if day else None for day in (since, until))
        rows = admin.usage(tenant, model, first, last)
        if as_csv:
            writer = csv.writer(sys.stdout)
            writer.writerow(USAGE_COLUMNS)
            writer.writerows(map(_never_a_formula, row.values()) for row in rows)
        else:
            report_all(rows, "Nothing was used.", as_json)


def _never_a_formula(cell: object) -> object:
    """A spreadsheet takes a leading apostrophe to mean text. `@acme/large` can call nothing."""
    is_risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_risky and not _PLAIN_MODEL_NAME.fullmatch(str(cell)) else cell
