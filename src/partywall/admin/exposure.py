"""Works out from the ledger who may have been exposed by an incident.

The window opens when the replica started, because a sampled check clears no other request.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from partywall.json_values import Json
from partywall.store.ledger import Entry
from partywall.store.model_store import Incident
from partywall.store.store import Store

FORMAT = 1
# Other gateways obey within a second, and their clocks may be a little off.
_SECONDS_TO_CONTAIN = 2
# These leak by way of the gateway, whatever the model.
_OF_THE_GATEWAY = ("errors", "stored", "status-routes", "duplicate-ids")
# These leak by way of hits, which leave a response the same as its replay.
_OF_THE_CACHE = ("partition", "shared-cache")


@dataclass
class _LedgerRequest:
    entry: Entry
    replicas: list[str] = field(default_factory=list)
    replay: str | None = None


def when(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return (
        datetime.fromtimestamp(seconds, UTC).isoformat("T", "milliseconds").replace("+00:00", "Z")
    )


def describe_incident(incident: Incident) -> Json:
    times = {"opened": when(incident.opened), "closed": when(incident.closed)}
    head = {
        "id": incident.id,
        "model": incident.model,
        "state": "closed" if incident.closed else "open",
    }
    return head | times | incident.details | {"since": when(incident.details["since"])}


def exposure_report(store: Store, incident: Incident, since: float | None = None) -> Json:
    details = incident.details
    start = min(filter(None, [since, details["since"]]), default=0) if details["since"] else 0
    end = incident.opened + _SECONDS_TO_CONTAIN
    requests: dict[str, _LedgerRequest] = {}
    events: list[tuple[float, str]] = [
        (incident.opened, f"Detected by {details['detector']}, and quarantined.")
    ]
    others = []
    checked = False
    for entry in store.ledger.entries(start):
        facts = entry.details
        if entry.kind == "request" and entry.time <= end:
            requests[facts["id"]] = _LedgerRequest(entry)
        elif entry.kind == "response" and facts["id"] in requests:
            requests[facts["id"]].replicas = facts["replicas"]
        elif entry.kind == "replay" and facts["id"] in requests:
            requests[facts["id"]].replay = facts["outcome"]
        elif entry.kind == "probe" and facts.get("incident") == incident.id:
            others.append(
                {key: facts[key] for key in ("model", "role", "replica", "probe", "verdict")}
            )
        elif entry.kind == "others_checked" and facts["incident"] == incident.id:
            checked = True
            events.append((entry.time, "Every other serving model and runtime had been probed."))
        elif entry.kind == "admin" and facts.get("model") == incident.model:
            events.append((entry.time, f"An operator ran `{facts['action']}`."))
    if start:
        events.append((start, "The window opens."))
    if incident.closed:
        events.append((incident.closed, "Restored, after its probes passed."))
    touched = [request for request in requests.values() if _within(request, incident, since)]
    return {
        "format": FORMAT,
        "incident": describe_incident(incident),
        "window": {"from": when(start) if start else None, "to": when(end)},
        "ledger_was_pruned": _pruned_since(store, start),
        "timeline": [{"time": when(time), "event": text} for time, text in sorted(events)],
        "others": {"finished": checked, "results": others},
        "any_tenant_could_read": details["detector"] in _OF_THE_GATEWAY,
        "tenants": _by_tenant(store, touched, details),
    }


def _pruned_since(store: Store, start: float) -> bool:
    first = next(store.ledger.rows(), None)
    return first is not None and first.number > 1 and first.time_ms / 1000 > start


def _within(request: _LedgerRequest, incident: Incident, since: float | None) -> bool:
    facts = request.entry.details
    details = incident.details
    if details["detector"] in _OF_THE_GATEWAY:
        return True
    if (facts["model"], facts["role"]) != (incident.model, details["role"]):
        return False
    if since is not None:  # the operator knows better, so other replicas and runs count too
        return True
    if details["replica"] is None:
        return bool(facts["gateway"] == details["gateway"])
    return not request.replicas or details["replica"] in request.replicas


def _by_tenant(store: Store, requests: list[_LedgerRequest], details: Json) -> list[Json]:
    known = store.tenants.snapshot().tenants
    tenants = dict[str, Json]()
    # Re-scoring allows for rounding, so only an exact replay can clear a response.
    exact = details["runtime"] == "embedded"
    replay_clears = exact and details["detector"] not in (*_OF_THE_GATEWAY, *_OF_THE_CACHE)
    for request in requests:
        name = request.entry.details["tenant"]
        identifier = request.entry.details["id"]
        blank: Json = {
            "may_have_leaked": [],
            "may_have_received": [],
            "differed": [],
            "cleared": [],
        }
        contact = known[name].contact if name in known else None
        tenant = tenants.setdefault(name, {"tenant": name, "contact": contact, **blank})
        # Replay says what shaped a response, and nothing about where its prompt went.
        tenant["may_have_leaked"].append(identifier)
        cleared = replay_clears and request.replay == "matched"
        tenant["cleared" if cleared else "may_have_received"].append(identifier)
        if request.replay == "differed":
            tenant["differed"].append(identifier)
    return [tenants[name] for name in sorted(tenants)]
