"""Operations that read the records: usage, statements, evidence and the ledger."""

import re
from datetime import date
from typing import Annotated, Literal, TypeVar

from pydantic import BeforeValidator, Field

from partywall.admin.billing import Grouping, place_of_usage, statement_columns
from partywall.admin.operations.inputs import Day, Input, Line, Paging, SomeMonth, Time
from partywall.admin.operations.operation import (
    Document,
    Effort,
    Listing,
    Operations,
    bad_cursor,
    place_in,
)
from partywall.admin.records import DayRecord, UsageRecord
from partywall.admin.service import AdminService, LedgerFilter
from partywall.errors import InvalidFieldError
from partywall.evidence_file import JSON_LINES
from partywall.json_values import Json
from partywall.spreadsheets import csv_lines

Moment = TypeVar("Moment", date, float)

operations = Operations()

_LAST_NUMBER = 10**18 - 1
_TENANT = "A name or an id. Default: every tenant."


class DaysWanted(Paging):
    since: Day | None = Field(default=None, description="The first UTC day.")
    until: Day | None = Field(default=None, description="The last.")


class TotalsWanted(DaysWanted):
    tenant: str | None = Field(default=None, description=_TENANT)


class OwnUsage(DaysWanted):
    model: str | None = None
    by: Grouping = Field(default="model", description="With `key`, a row for each key as well.")


class UsageWanted(OwnUsage):
    tenant: str | None = Field(default=None, description=_TENANT)


class OwnEvidence(Input):
    month: SomeMonth


class EvidenceWanted(OwnEvidence):
    name: str


class OwnStatement(OwnEvidence):
    by: Grouping = "model"
    format: Literal["json", "csv"] = "json"


class StatementWanted(OwnStatement):
    tenant: str | None = Field(default=None, description=_TENANT)


class EntriesWanted(Paging):
    kind: Line | None = Field(default=None, description="Such as `request`, `probe` or `admin`.")
    tenant: Line | None = Field(default=None, description=_TENANT)
    text: Line | None = Field(default=None, description="Such as a model, or a request's id.")
    since: Time | None = None
    until: Time | None = None


class LedgerCheck(Input):
    head: str | None = Field(default=None, description="An earlier head, to catch a cut tail.")
    key: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = Field(
        default=[], description="Other gateways' public keys."
    )


@operations.at("GET /usage")
def usage(admin: AdminService, given: UsageWanted) -> Listing[UsageRecord]:
    """Requests, tokens and cost, by day, tenant and model."""
    _require_in_order(given.since, given.until)
    first = given.since
    for day in place_in(given)[:1]:
        try:
            first = max(first or date.min, date.fromisoformat(day))
        except ValueError:
            raise bad_cursor() from None
    rows = admin.usage(given.tenant, given.model, first, given.until, by_key=given.by == "key")
    return Listing(rows, place_of_usage)


@operations.at("GET /usage/daily")
def daily_usage(admin: AdminService, given: TotalsWanted) -> Listing[DayRecord]:
    """The same, added up to one row for each day."""
    _require_in_order(given.since, given.until)
    return Listing.sorted_by(admin.daily_usage(given.tenant, given.since, given.until), "day")


@operations.at("GET /statement")
def statement(admin: AdminService, given: StatementWanted) -> Json | Document:
    """A month's costs, by model or by key."""
    made = admin.statement(given.month, given.tenant, given.by)
    if given.format == "json":
        return made
    lines = csv_lines(statement_columns(given.by), made["lines"])
    return Document("text/csv", lines, f"statement-{given.month}.csv")


@operations.at("GET /tenants/{name}/evidence", Effort.HEAVY)
def evidence(admin: AdminService, given: EvidenceWanted) -> Document:
    """A tenant's month as one signed file, which `partywall evidence verify` checks."""
    lines = admin.evidence(given.name, given.month)
    return Document(JSON_LINES, lines, f"evidence-{given.month}.jsonl")


@operations.at("GET /ledger")
def export_ledger(admin: AdminService, given: Paging) -> Listing[Json]:
    """Every entry, as it is stored."""
    return Listing(admin.ledger_rows(_number_in(given)), _place_of_an_entry)


@operations.at("GET /ledger/search")
def search_ledger(admin: AdminService, given: EntriesWanted) -> Listing[Json]:
    """The entries that match, newest first."""
    _require_in_order(given.since, given.until)
    wanted = LedgerFilter(**given.others_than("limit", "cursor"))
    # Places must rise, and these numbers fall.
    rows = admin.search_ledger(wanted, _LAST_NUMBER - _number_in(given))
    return Listing(rows, lambda entry: [f"{_LAST_NUMBER - entry['number']:018}"])


@operations.at("GET /ledger/changes")
def list_changes(admin: AdminService, given: Paging) -> Listing[Json]:
    """Who changed what, from what to what."""
    return Listing(admin.changes(_number_in(given)), _place_of_an_entry)


@operations.at("GET /ledger/head")
def ledger_head(admin: AdminService, given: Input) -> Json:
    """The latest entry's number and hash."""
    return admin.ledger_head()


@operations.at("GET /ledger/verify", Effort.HEAVY)
def verify_ledger(admin: AdminService, given: LedgerCheck) -> Json:
    """Check every hash and signature. See `intact`."""
    head = re.search(r"(\d{1,18}):([0-9a-f]{64})", given.head or "")
    if given.head is not None and not head:
        raise InvalidFieldError("head", "it should be what `partywall ledger head` printed")
    return admin.verify_ledger(given.key, (int(head[1]), head[2]) if head else None)


def _place_of_an_entry(entry: Json) -> list[str]:
    return [f"{entry['number']:018}"]


def _require_in_order(since: Moment | None, until: Moment | None) -> None:
    if since is not None and until is not None and since > until:
        raise InvalidFieldError("since", "it is after `until`")


def _number_in(paging: Paging) -> int:
    (digits, *_) = place_in(paging) or ["0" * 18]
    if not re.fullmatch("[0-9]{18}", digits):
        raise bad_cursor()
    return int(digits)
