"""What each page of the console shows. It comes from the same operations as the commands' output.

Each function blocks, and raises SetupError.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from partywall.admin.incident_report import evidence_in
from partywall.admin.operations import OPERATIONS
from partywall.admin.operations.inputs import checked
from partywall.admin.operations.record_operations import OwnEvidence
from partywall.admin.service import AdminService
from partywall.console.status_reader import FleetStatus
from partywall.errors import InvalidFieldError, NotFoundError
from partywall.json_values import Json
from partywall.times import Month, when
from partywall.web.charts import month_of_usage

ROWS_ON_A_PAGE = 50
_FILTERS = ("kind", "tenant", "text", "since", "until")


class Visit(NamedTuple):
    admin: AdminService
    status: FleetStatus
    query: Mapping[str, str]

    def given(self, *names: str) -> Json:
        """A form sends its empty fields too."""
        return {name: text for name in names if (text := self.query.get(name, "").strip())}

    def ask(self, operation: str, /, **fields: object) -> Any:
        return OPERATIONS[operation].answer(self.admin, fields)

    def page(self, operation: str, /, **fields: object) -> Any:
        return self.ask(operation, limit=ROWS_ON_A_PAGE, **self.given("cursor"), **fields)

    def usage(self, **whose: str) -> Json:
        month = checked(OwnEvidence, self.given("month")).month
        days = {"since": str(month.first_day), "until": str(month.last_day)}
        return month_of_usage(month, self.ask("daily_usage", **days, **whose)["data"])


def overview(visit: Visit) -> Json:
    return {"usage": visit.usage() if visit.status.has_its_store else None}


def model(visit: Visit) -> Json:
    name = visit.query.get("name", "")
    if name not in visit.status.models:
        raise NotFoundError(f"no running gateway has a model {name[:200]!r}")
    return {"model": visit.status.models[name]}


def tenants(visit: Visit) -> Json:
    try:
        found = visit.page("list_tenants", **visit.given("search"))
    except InvalidFieldError as error:
        return _beside_its_field(error, "search")
    return {"tenants": found, "month": str(Month.current()), "errors": {}}


def tenant(visit: Visit) -> Json:
    record = visit.ask("show_tenant", name=visit.query.get("name", ""))
    usage = visit.usage(tenant=record["tenant_id"])
    return {
        "tenant": record,
        "usage": usage,
        "statement": visit.ask("statement", tenant=record["tenant_id"], month=usage["month"]),
        "keys": visit.page("list_keys", name=record["tenant"]),
    }


def incidents(visit: Visit) -> Json:
    """The open ones first, and then the newest."""
    newest_first = visit.admin.incidents()[::-1]
    return {"incidents": sorted(newest_first, key=lambda one: one["state"] != "open")}


def incident(visit: Visit) -> Json:
    found = visit.ask("show_incident", id=visit.query.get("id", ""))
    notices = visit.admin.notices_about(found["id"])
    return {
        "incident": found,
        "evidence": list(evidence_in(found)),
        "told": len({one["tenant"] for one in notices}),
        "notices": sorted(notices, key=lambda one: one["published"], reverse=True)[:ROWS_ON_A_PAGE],
    }


def ledger(visit: Visit) -> Json:
    filters = visit.given(*_FILTERS)
    facts = {"filters": filters, "head": visit.ask("ledger_head")["head"], "errors": {}}
    try:
        found = visit.page("search_ledger", **filters)
    except InvalidFieldError as error:
        return facts | _beside_its_field(error, *_FILTERS)
    except NotFoundError:
        return facts | {"errors": {"tenant": "There is no tenant with this name or id."}}
    for entry in found["data"]:
        entry |= {"time": when(entry["time_ms"] / 1000), "details": _details_of(entry)}
    return facts | {"entries": found}


def credentials(visit: Visit) -> Json:
    return {"credentials": visit.page("list_credentials")}


def _beside_its_field(error: InvalidFieldError, *fields: str) -> Json:
    if error.field not in fields:
        raise error
    return {"errors": {error.field: error.reason[0].upper() + error.reason[1:]}}


def _details_of(entry: Json) -> Json:
    """One that has been altered may be anything, and is what an operator most needs to see."""
    try:
        return dict(json.loads(entry["details"]))
    except (ValueError, TypeError):
        return {"unreadable": entry["details"]}
