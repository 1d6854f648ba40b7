"""Operations on incidents, from opening one to telling the tenants."""

import json
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from partywall.admin.incident_report import as_html, as_markdown, in_brief
from partywall.admin.operations.inputs import FilledLine, Input, Line, Lines, Paging, Time
from partywall.admin.operations.operation import JSON, Document, Effort, Listing, Operations
from partywall.admin.records import NoticeRecord
from partywall.admin.service import AdminService
from partywall.evidence_file import JSON_LINES
from partywall.json_stream import json_pieces
from partywall.json_values import Json

operations = Operations()

_FORMATS = {
    "json": (JSON, json_pieces),
    "markdown": ("text/markdown", as_markdown),
    "html": ("text/html", as_html),
}


class OfAnIncident(Input):
    id: str


class IncidentToOpen(Input):
    model: str
    summary: FilledLine = "A leak was reported."
    since: Time | None = Field(default=None, description="Default: when this build first served.")


class WindowToSet(OfAnIncident):
    since: Time
    until: Time | None = Field(default=None, description="Default: when it was contained.")
    reason: FilledLine


class ReportWanted(OfAnIncident):
    format: Literal["json", "markdown", "html"] = "json"
    since: Time | None = Field(default=None, description="Opens the window at this earlier time.")


class DraftsWanted(OfAnIncident):
    message: Lines = Field(default="", description="For every notice, so it must name no tenant.")


class Publication(DraftsWanted):
    tenants: list[str] | None = Field(default=None, description="Default: all that were exposed.")


class ExposureWanted(Paging, OfAnIncident):
    search: Line = Field(default="", description="Part of a tenant's name.")


class NoticesWanted(Paging, OfAnIncident):
    pass


@operations.at("GET /incidents")
def list_incidents(admin: AdminService, given: Paging) -> Listing[Json]:
    """List the incidents."""
    return Listing.sorted_by(admin.incidents(), "opened", "id")


@operations.at("POST /incidents")
def open_incident(admin: AdminService, given: IncidentToOpen) -> Json:
    """Open an incident by hand, and quarantine the model if it is not yet."""
    return admin.open_incident(given.model, given.summary, given.since)


@operations.at("GET /incidents/{id}")
def show_incident(admin: AdminService, given: OfAnIncident) -> Json:
    """Show what was found, where and when."""
    return admin.incident(given.id)


@operations.at("POST /incidents/{id}/window")
def set_window(admin: AdminService, given: WindowToSet) -> Json:
    """Set the time in which requests count as exposed, and say why."""
    return admin.set_window(given.id, given.since, given.until, given.reason)


@operations.at("GET /incidents/{id}/report", Effort.HEAVY)
def report_incident(admin: AdminService, given: ReportWanted) -> Document:
    """The timeline, who may have been exposed, and drafts. It names every tenant."""
    media_type, write = _FORMATS[given.format]
    notes: list[str] = []

    def pieces() -> Iterator[str]:
        with admin.incident_report(given.id, given.since) as report:
            notes.extend(report["notes"])
            yield from write(report)

    return Document(media_type, pieces(), notes=notes)


@operations.at("GET /incidents/{id}/exposure", Effort.HEAVY)
def show_exposure(admin: AdminService, given: ExposureWanted) -> Json:
    """The report in brief: its lists as counts, and its tenants a page at a time."""
    with admin.exposure(given.id) as report:
        search = given.search.strip().casefold()
        found = (one for one in report["tenants"] if search in one["tenant"].casefold())
        page = Listing.sorted_by(found, "tenant", "tenant_id").page(given)
        return in_brief(report, page["data"]) | {"next": page["next"]}


@operations.at("POST /incidents/{id}/drafts", Effort.HEAVY)
def draft_notices(admin: AdminService, given: DraftsWanted) -> Document:
    """Each exposed tenant's notice, with its list of requests: one JSON object a line."""

    def lines() -> Iterator[str]:
        with admin.incident_report(given.id, message=given.message) as report:
            for one in report["tenants"]:
                who = {name: one[name] for name in ("tenant", "tenant_id", "contact", "removed")}
                yield json.dumps(who | {"text": "".join(one["notice"].pieces())}) + "\n"

    return Document(JSON_LINES, lines())


@operations.at("POST /incidents/{id}/publish", Effort.HEAVY)
def publish_notices(admin: AdminService, given: Publication) -> Json:
    """Show each exposed tenant its notice. One that has not changed is not published again."""
    return admin.publish_notices(given.id, given.message, given.tenants)


@operations.at("GET /incidents/{id}/notices")
def list_notices(admin: AdminService, given: NoticesWanted) -> Listing[NoticeRecord]:
    """List the notices that have been published."""
    return Listing.sorted_by(admin.notices_about(given.id), "published", "id")
