"""Works out from the ledger who may have been exposed by an incident.

The window opens when that build of the engine first served, on any replica or gateway, because a
sampled check clears no other request. It goes by the ledger's order, which no clock can upset.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from partywall.admin.exposed_requests import ExposedRequests, ExposedTenant
from partywall.json_values import Json
from partywall.lifecycle.descriptions import engine_of
from partywall.store.identities import Names
from partywall.store.model_store import OPERATOR, Incident
from partywall.store.store import Store
from partywall.times import when

FORMAT = 1
# Other gateways obey within a second, and their clocks may be a little off.
_SECONDS_TO_CONTAIN = 2
# Refusals are counted for a minute before the count is written.
_SECONDS_UNTIL_COUNTED = 62
# A hit leaves a response the same as its replay. Of an operator's incident, nothing is known.
_NOT_SHOWN_BY_REPLAY = ("partition", "shared-cache", "response-cache", OPERATOR)
_NO_EFFECT = "--since had no effect: the window already opens earlier, and is never cut."
_OF_A_PROBE = ("model", "role", "replica", "probe", "verdict", "reason")


def describe_incident(incident: Incident) -> Json:
    times = {"opened": when(incident.opened), "closed": when(incident.closed)}
    head = {
        "id": incident.id,
        "model": incident.model,
        "state": "closed" if incident.closed else "open",
    }
    described = head | times | incident.details | {"since": when(incident.details["since"])}
    described["containment"] = incident.containment
    if window := incident.details.get("window"):
        described["window"] = window | {end: when(window[end]) for end in ("since", "until")}
    return described


@contextmanager
def exposure_report(store: Store, incident: Incident, since: float | None = None) -> Iterator[Json]:
    """Its lists of requests can be read only within this."""
    with closing(ExposedRequests()) as requests:
        reading = _LedgerReading(incident, requests, store.tenants.names())
        for row in store.ledger.rows():
            reading.add(row.number, row.time_ms / 1000, row.kind, json.loads(row.details))
        yield _report(store, incident, reading, since)


class _LedgerReading:
    """One pass, which keeps every request that the deployment had until it was restored.

    It also keeps those that reached the faulty engine under another name or role, as they do before
    a reload renames a model.
    """

    def __init__(self, incident: Incident, requests: ExposedRequests, names: Names) -> None:
        self.requests = requests
        self.first_on_that_build: int | None = None  # an entry's number
        self.pruned_until: float | None = None
        self.unlisted_refusals: Counter[str] = Counter()
        self.others: list[Json] = []
        self.others_checked: float | None = None
        self.actions: list[tuple[float, str]] = []
        self._incident = incident
        self._names = names
        self._in_the_gateway = incident.is_in_the_gateway
        self._engine = engine_of(incident.details.get("replica") or "")
        self._elsewhere: dict[str, tuple[int, float, Json]] = {}  # until a response says where
        self._is_first = True
        self._has_opened = False
        self._restored = math.inf

    def add(self, number: int, time: float, kind: str, facts: Json) -> None:
        incident = self._incident
        if self._is_first and number > 1:
            self.pruned_until = time
            self._has_opened = time > incident.opened
        self._is_first = False
        match kind:
            case "request" if self._restored == math.inf:
                self._note_a_request(number, time, facts)
            case "response":
                self._note_a_response(facts)
            case "moved":
                self._note_builds(self.requests.number_of(facts["id"]), facts["builds"])
            case "replay":
                self.requests.note_replay(facts["id"], facts["outcome"])
            case "refusals" if self._in_the_gateway:
                if time < self._restored + _SECONDS_UNTIL_COUNTED:
                    self.unlisted_refusals[self._tenant_in(facts).identity] += facts["count"]
            case "probe" if facts.get("incident") == incident.id:
                self.others.append({key: facts.get(key) for key in _OF_A_PROBE})
            case "others_checked" if facts["incident"] == incident.id:
                self.others_checked = time
            case "incident" if facts["incident"] == incident.id:
                self._has_opened = True
                self._restored = math.inf
            case "restored" if self._has_opened and facts["model"] == incident.model:
                self._restored = min(self._restored, time)
            case "admin" if facts["action"] == "tenant remove" and "by" not in facts:
                # It is from before entries had ids, and its name may since have been used again.
                name = facts["tenant"]
                self.requests.change_identity(self._tenant_in(facts).identity, f"{name}~{number}")
            case "admin" if facts.get("model") == incident.model:
                self.actions.append(
                    (time, f"{facts.get('by', 'An operator')} ran `{facts['action']}`.")
                )
            case "reload":
                self.actions += [
                    (time, f"{facts['gateway']} reloaded its config: {change['change']}.")
                    for change in facts["changes"]
                    if change["model"] == incident.model
                ]

    def _note_a_request(self, number: int, time: float, request: Json) -> None:
        if self._is_in_scope(request):
            self._keep(number, time, request)
        elif self._engine and request["model"]:
            self._elsewhere[request["id"]] = (number, time, request)

    def _note_a_response(self, response: Json) -> None:
        request = self._elsewhere.pop(response["id"], None)
        if request and self._engine in map(engine_of, response.get("replicas") or []):
            self._keep(*request)

    def _keep(self, number: int, time: float, request: Json) -> None:
        self.requests.add(number, request["id"], time, self._tenant_in(request))
        self._note_builds(number, request.get("builds"))

    def _tenant_in(self, facts: Json) -> ExposedTenant:
        """The earliest entries have only a name, and the latest only an id."""
        identity: str = facts.get("tenant_id") or facts["tenant"]
        name = self._names.of(facts["tenant"])
        return ExposedTenant(name, self._names.new_ids.get(identity, identity))

    def _is_in_scope(self, request: Json) -> bool:
        place = (self._incident.model, self._incident.details["role"])
        return self._in_the_gateway or (request["model"], request["role"]) == place

    def _note_builds(self, number: int | None, builds: list[str] | None) -> None:
        """What is not known cannot be ruled out. An operator's own window names no build."""
        faulty = self._incident.details.get("builds")
        is_unknown = self._in_the_gateway or faulty is None or (faulty and not builds)
        if number and (is_unknown or not set(faulty or ()).isdisjoint(builds or ())):
            self.first_on_that_build = min(number, self.first_on_that_build or number)


class _Window(NamedTuple):
    start: float
    end: float
    may_reach_back: bool  # past the start of a ledger that has been pruned
    notes: list[str]


def _by_the_build(incident: Incident, reading: _LedgerReading, since: float | None) -> _Window:
    """Drops the requests from before it."""
    details = incident.details
    requests = reading.requests
    start = min(details["since"], math.inf if since is None else since)
    firsts = [requests.first_since(start), reading.first_on_that_build]
    earlier = requests.drop_before(min(filter(None, firsts), default=2**62))
    times = requests.times()
    start = min([start, *times])
    end = max([incident.opened + _SECONDS_TO_CONTAIN, *times])
    has_no_effect = since is not None and not (since == start < details["since"])
    # With no request from an earlier build left, this one's first may have been pruned.
    may_reach_back = not earlier and details.get("builds") != []
    return _Window(start, end, may_reach_back, [_NO_EFFECT] * has_no_effect)


def _as_set(incident: Incident, reading: _LedgerReading, since: float | None) -> _Window:
    """Drops the requests outside it."""
    window = incident.details["window"]
    start = min(window["since"], math.inf if since is None else since)
    dropped = reading.requests.drop_outside(start, window["until"] or math.inf)
    end = window["until"] or max([incident.opened + _SECONDS_TO_CONTAIN, *reading.requests.times()])
    note = f"{window['by']} set the window, which leaves out {dropped} requests: {window['reason']}"
    has_no_effect = since is not None and since >= window["since"]
    return _Window(start, end, False, [note] + [_NO_EFFECT] * has_no_effect)


def _report(store: Store, incident: Incident, reading: _LedgerReading, since: float | None) -> Json:
    find = _as_set if "window" in incident.details else _by_the_build
    start, end, may_reach_back, notes = find(incident, reading, since)
    pruned = reading.pruned_until
    events = [(time, text) for time, text in reading.actions if time >= start]
    events.append((incident.opened, _opening_of(incident)))
    if reading.others_checked and not incident.is_in_the_gateway:
        text = "Every other serving model and runtime had been probed."
        events.append((reading.others_checked, text))
    if start:
        events.append((start, "The window opens."))
    if incident.closed:
        events.append((incident.closed, "Restored, after its probes passed."))
    return {
        "format": FORMAT,
        "incident": describe_incident(incident),
        "containment": incident.containment,
        "window": {"from": when(start) if start else None, "to": when(end)},
        "notes": notes,
        "ledger_was_pruned": pruned is not None and (pruned > start or may_reach_back),
        "timeline": [{"time": when(time), "event": text} for time, text in sorted(events)],
        "others": {"finished": reading.others_checked is not None, "results": reading.others},
        "any_tenant_could_read": incident.is_in_the_gateway,
        "tenants": _by_tenant(store, incident, reading),
    }


def _opening_of(incident: Incident) -> str:
    detector = incident.details["detector"]
    if detector == OPERATOR:
        return "Opened by an operator."
    return f"Detected by {detector}, and quarantined."


def _by_tenant(store: Store, incident: Incident, reading: _LedgerReading) -> list[Json]:
    details = incident.details
    requests = reading.requests
    known = {tenant.id: tenant for tenant in store.tenants.snapshot().tenants.values()}
    # Re-scoring allows for rounding, so only an exact replay can clear a response.
    is_exact = details["runtime"] == "embedded" and not incident.is_in_the_gateway
    clearing = "matched" if is_exact and details["detector"] not in _NOT_SHOWN_BY_REPLAY else "none"
    return [
        {
            "tenant": name,
            "tenant_id": identity,
            "removed": identity not in known,
            "contact": known[identity].contact if identity in known else None,
            # Replay says what shaped a response, and nothing about where its prompt went.
            "may_have_leaked": requests.of(identity),
            "may_have_received": requests.of(identity, clearing, but=True),
            "differed": requests.of(identity, "differed"),
            "cleared": requests.of(identity, clearing),
            "unlisted_refusals": reading.unlisted_refusals[identity],
        }
        for name, identity in requests.tenants()
    ]
