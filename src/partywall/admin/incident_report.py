"""Words an exposure report, and drafts its notices. No tenant's notice can name another."""

from collections.abc import Iterator
from functools import cache, partial
from typing import TYPE_CHECKING

from partywall.admin.documents import Block, Bullets, Grid, Heading, html_of, markdown_of
from partywall.json_stream import LongText
from partywall.json_values import Json
from partywall.store.model_store import OPERATOR

if TYPE_CHECKING:
    import jinja2

_COLUMNS = {
    "may_have_leaked": "May have leaked",
    "may_have_received": "May have received",
    "differed": "Of those, differed on replay",
    "cleared": "Cleared",
}


def with_drafts(report: Json, message: str = "") -> Json:
    """The message goes into every notice."""
    tenants = [
        one | {"notice": LongText(partial(_notice, report, one, message, listed=True))}
        for one in report["tenants"]
    ]
    return report | {"tenants": tenants, "disclosure": _disclosure(report)}


def in_brief(report: Json, tenants: list[Json]) -> Json:
    """With only those of its tenants, each with counts in place of its lists of requests."""
    counted = [
        one
        | {key: len(one[key]) for key in _COLUMNS}
        | {"notice": notice_without_its_list(report, one, "")}
        for one in tenants
    ]
    return report | {
        "tenants": counted,
        "tenant_count": len(report["tenants"]),
        "request_count": sum(len(one["may_have_leaked"]) for one in report["tenants"]),
        "cautions": list(_cautions_about(report)),
        "others": report["others"] | {"note": _note_on_others(report)},
        "disclosure": _disclosure(report),
    }


def _disclosure(report: Json) -> str:
    return _template("disclosure.txt").render(report, opens=_start_of(report))


def notice_without_its_list(report: Json, tenant: Json, message: str) -> str:
    return "".join(_notice(report, tenant, message, listed=False)).strip()


def _notice(report: Json, tenant: Json, message: str, *, listed: bool) -> Iterator[str]:
    """The template is given no other tenant, and so cannot name one."""
    # A window may open at the very moment of another tenant's request.
    start = report["window"]["from"]
    opens = f"{start[:13]}:00:00Z" if start else _start_of(report)
    is_cut = (report["incident"].get("window") or {}).get("until")
    facts = {"incident": report["incident"], "opens": opens, "closes": is_cut or "then"}
    return _template("notice.txt").generate(facts, one=tenant, message=message, listed=listed)


def as_markdown(report: Json) -> Iterator[str]:
    return markdown_of(_blocks(report))


def as_html(report: Json) -> Iterator[str]:
    return html_of(f"Incident {report['incident']['id']}", _blocks(report))


@cache
def _template(name: str) -> "jinja2.Template":
    import jinja2  # late, since every command imports this module

    loader = jinja2.PackageLoader("partywall.admin")
    return jinja2.Environment(loader=loader, trim_blocks=True).get_template(name)


def _start_of(report: Json) -> str:
    return report["window"]["from"] or "the start of our records"


def _blocks(report: Json) -> Iterator[Block]:
    incident = report["incident"]
    yield Heading(1, f"Incident {incident['id']}: {incident['model']}")
    yield f"{incident['summary']} The incident is {incident['state']}."
    place = incident["replica"] or incident["gateway"]
    facts = {
        "Runtime": f"{incident['runtime']} ({incident['role']})"
        + (f", at {place}" if place else ""),
        "Detected by": incident["detector"],
        "Containment": report["containment"],
        "Window": f"{_start_of(report)} to {report['window']['to']}",
    }
    yield Grid(["", ""], facts.items())
    yield from _cautions_about(report)
    yield Heading(2, "Timeline")
    yield Bullets(f"{one['time']}: {one['event'].replace('`', '')}" for one in report["timeline"])
    yield Heading(2, "Evidence")
    yield Bullets(evidence_in(incident))
    yield Heading(2, "Other models")
    yield from _others_in(report)
    yield Heading(2, "Exposure")
    yield "Any request in the window may have leaked. A response is cleared only by its own replay."
    tenants = report["tenants"]
    counts = ([_name_of(one), *(len(one[key]) for key in _COLUMNS)] for one in tenants)
    yield Grid(["Tenant", *_COLUMNS.values()], counts)
    yield Heading(2, "Draft notices")
    for one in tenants:
        yield Heading(3, f"To {_name_of(one)} ({one['contact'] or 'no contact is set'})")
        yield one["notice"]
    yield Heading(2, "Draft disclosure")
    yield LongText(lambda: [report["disclosure"]])


def _cautions_about(report: Json) -> Iterator[str]:
    yield from report["notes"]
    if report["ledger_was_pruned"]:
        yield "Part of this window may have been pruned, so the lists below may be incomplete."
    if report["any_tenant_could_read"]:
        yield "The leak was in the gateway, so any tenant may have read these, by other requests."


def _name_of(tenant: Json) -> str:
    return f"{tenant['tenant']}{', since removed' * tenant['removed']}"


def evidence_in(incident: Json) -> Iterator[str]:
    for one in incident.get("evidence", []):
        canary = f" Canary: {one['canary']}." if one["canary"] else ""
        yield one["summary"] + canary + (f" p ≤ {one['p_value']:.1e}." if one["p_value"] else "")
    if not incident.get("evidence"):
        request = incident.get("request")
        yield incident["summary"] + (f" Request: {request}." if request else "")


def _others_in(report: Json) -> Iterator[Block]:
    def line(one: Json) -> str:
        verdict = {"leak": "leak", "no_leak_found": "no leak found"}.get(one["verdict"])
        verdict = verdict or f"not checked. {one['reason'] or 'It was inconclusive.'}"
        return f"{one['model']} ({one['replica'] or one['role']}), {one['probe']}: {verdict}"

    results = report["others"]["results"]
    if results:
        yield Bullets(map(line, results))
    if note := _note_on_others(report):
        yield note


def _note_on_others(report: Json) -> str | None:
    if report["any_tenant_could_read"]:
        return "A fault in the gateway reaches every model, so all their requests are listed."
    if report["incident"]["detector"] == OPERATOR:
        return "Not checked: an incident that is opened by hand starts no probes."
    if not report["others"]["finished"]:
        return "Their check has not finished."
    return None if report["others"]["results"] else "Nothing else was serving."
