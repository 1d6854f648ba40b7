"""Publishes an incident's notices, so that each exposed tenant can read its own."""

from collections.abc import Collection, Iterator
from functools import partial

from partywall.admin.incident_report import notice_without_its_list
from partywall.admin.records import notice_record
from partywall.errors import NotFoundError
from partywall.json_values import Json
from partywall.store.model_store import Incident
from partywall.store.store import Store


def publish(
    store: Store, incident: Incident, report: Json, message: str, only: Collection[str] | None
) -> Json:
    """`only` has names or ids. A tenant that has been removed has no key to read with."""
    exposed = report["tenants"]
    known = {one[name] for one in exposed for name in ("tenant", "tenant_id")}
    if unknown := sorted(set(only or ()) - known):
        raise NotFoundError(f"{unknown[0][:80]!r} has no request in the window of {incident.id}")
    wanted = [one for one in exposed if only is None or {one["tenant"], one["tenant_id"]} & {*only}]
    published = []
    for one in (one for one in wanted if not one["removed"]):
        text = notice_without_its_list(report, one, message)
        notice = store.notices.publish(incident, one["tenant_id"], text, partial(_requests_of, one))
        published.append(notice_record(notice, one["tenant"]))
    unreachable = [{"tenant": one["tenant"]} for one in wanted if one["removed"]]
    return {"incident": incident.id, "published": published, "removed": unreachable}


def _requests_of(tenant: Json) -> Iterator[Json]:
    some_are_cleared = len(tenant["cleared"]) > 0
    for request, replay in tenant["may_have_leaked"].with_replays():
        yield {"id": request, "and_its_response": not (some_are_cleared and replay == "matched")}
