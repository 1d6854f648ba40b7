"""`partywall usage` and `statement`. The table, the JSON and the CSV have the same rows."""

import sys
from datetime import datetime
from typing import Annotated, Literal

import typer

from partywall.cli.admin_access import AdminUrl, admin_at, given, print_document
from partywall.cli.common import AsJson, ConfigFile, Data, MonthOption, print_json, report_all
from partywall.errors import SetupError
from partywall.spreadsheets import csv_lines

Tenant = Annotated[str | None, typer.Argument(help="A name or an id. Default: every tenant.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV and nothing else.")]


def _day(text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(formats=["%Y-%m-%d"], metavar="DAY", help=text)
    return option


def _require_one_format(as_csv: bool, as_json: bool) -> None:
    if as_csv and as_json:
        raise SetupError("give --csv or --json, and not both")


def usage(
    tenant: Tenant = None,
    model: Annotated[str | None, typer.Option(help="Only this model.")] = None,
    since: Annotated[datetime | None, _day("The first day, in UTC, as 2026-01-31.")] = None,
    until: Annotated[datetime | None, _day("The last day.")] = None,
    by: Annotated[
        Literal["model", "key", "day"],
        typer.Option(help="With `key`, a row for each key as well. With `day`, one for each day."),
    ] = "model",
    as_csv: AsCsv = False,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show requests, tokens and cost by day, tenant and model."""
    from partywall.admin.records import DayRecord, UsageRecord

    _require_one_format(as_csv, as_json)
    if since and until and since > until:
        raise SetupError("--since is after --until")
    if by == "day" and model:
        raise SetupError("--by day adds up every model; leave out --model")
    wanted = given(since=since and str(since.date()), until=until and str(until.date()))
    wanted |= given(tenant=tenant, model=model)
    with admin_at(admin_url, data, config) as admin:
        if by == "day":
            rows = admin.rows("daily_usage", **wanted)
            columns = list(DayRecord.__annotations__)
        else:
            rows = admin.rows("usage", by=by, **wanted)
            columns = [one for one in UsageRecord.__annotations__ if one != "key_id" or by == "key"]
        if as_csv:
            sys.stdout.writelines(csv_lines(columns, rows))
        else:
            report_all(rows, "Nothing was used.", as_json)


def statement(
    tenant: Tenant = None,
    month: MonthOption = None,
    by: Annotated[Literal["model", "key"], typer.Option(help="What has a line.")] = "model",
    as_csv: AsCsv = False,
    data: Data = None,
    config: ConfigFile = None,
    admin_url: AdminUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show a month's costs, at the prices that each request had."""
    _require_one_format(as_csv, as_json)
    wanted = given(tenant=tenant, month=month, by=by)
    with admin_at(admin_url, data, config) as admin:
        if as_csv:
            print_document(admin.document("statement", format="csv", **wanted))
            return
        made = admin.ask("statement", **wanted)
    if as_json:
        print_json(made)
    else:
        report_all(made["lines"], "Nothing was used.", as_json)
        print(f"Total for {made['month']}: {made['total']}")
