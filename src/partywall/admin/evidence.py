"""Reads one tenant's month out of the ledger, as records that tell of no other tenant.

So they have no entry's number, and no count of probes, since those slow down under load. Any time
that is not the tenant's own, or an incident's, is given only to the hour.
"""

import json
import math
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing

from partywall.evidence_file import EVIDENCE_FORMAT
from partywall.json_values import Json
from partywall.store.model_store import SAME_SHAPE
from partywall.store.store import Store
from partywall.store.tenant_store import Tenant
from partywall.times import Month, start_of_the_hour, timestamp, when

_HOUR = 3600
_DAY = 86_400
_KINDS = ("request", "response", "withheld", "replay", "refusals", "probe", "lost", "admin")
_OF_A_RESPONSE = ("outcome", "protection", "prompt_tokens", "cached_tokens", "completion_tokens")

_Runtime = tuple[str, str]  # a model and a role


def evidence_of(store: Store, tenant: Tenant, month: Month) -> Iterator[Json]:
    issued = time.time()
    # On disk, since there may be millions. The file is deleted on closing.
    with closing(sqlite3.connect("")) as requests:
        reading = _MonthReading(tenant, month, requests, store.tenants.names().new_ids)
        for row in store.ledger.rows(_KINDS, since=month.start, until=month.end + 2 * _DAY):
            reading.add(row.time_ms / 1000, row.kind, json.loads(row.details))
        yield {
            "type": "evidence",
            "format": EVIDENCE_FORMAT,
            "tenant": tenant.name,
            "tenant_id": tenant.id,
            "month": str(month),
            "issued": timestamp(issued),
            "unlisted_refusals": reading.unlisted_refusals,
        }
        used: defaultdict[_Runtime, Counter[int]] = defaultdict(Counter)  # requests, by the hour
        for began, request in reading.requests():
            if request["model"]:
                used[request["model"], request["role"]][start_of_the_hour(began)] += 1
            yield request
    for runtime in sorted(used):
        yield from _checks_of(runtime, reading.passed[runtime])
        yield from _unchecked_hours(runtime, used[runtime], reading.passed[runtime])
    if (pruned := store.ledger.pruned_until()) and pruned > month.start:
        until = min(month.end, start_of_the_hour(pruned) + _HOUR)
        yield _gap(month.start, until, "the ledger has been pruned, so requests may be missing")
    for hour in sorted(reading.losses):
        yield _gap(hour, hour + _HOUR, "a failover lost entries, so requests may be missing")
    yield from _incidents_of(store, tenant, month, {model for model, _ in used})


class _MonthReading:
    def __init__(
        self, tenant: Tenant, month: Month, requests: sqlite3.Connection, new_ids: dict[str, str]
    ) -> None:
        self.unlisted_refusals = 0
        # By the hour, the probes that found no leak.
        self.passed: defaultdict[_Runtime, defaultdict[int, set[str]]] = defaultdict(
            lambda: defaultdict(set)
        )
        self.losses: set[int] = set()
        self._tenant = tenant
        self._month = month
        self._ids = {tenant.id, *(old for old, new in new_ids.items() if new == tenant.id)}
        self._requests = requests
        requests.execute("CREATE TABLE requests (id UNIQUE, time, day, record)")

    def add(self, time: float, kind: str, facts: Json) -> None:
        is_in_the_month = time < self._month.end
        match kind:
            case "request" if self._is_its_own(time, facts):
                self._begin(time, facts)
            case "response":
                ending = {name: facts.get(name) for name in (*_OF_A_RESPONSE, "cost")}
                self._update(facts["id"], ending, facts.get("day"))
            case "withheld":
                refund = {"cost": "0"} if facts["refunded"] else {}
                self._update(facts["id"], {"outcome": "withheld", **refund})
            case "replay":
                self._update(facts["id"], {"replay": facts["outcome"]})
            case "refusals" if is_in_the_month and self._is_its_own(time, facts):
                self.unlisted_refusals += facts["count"]
            case "probe" if is_in_the_month and _is_a_routine_pass(facts):
                hours = self.passed[facts["model"], facts["role"]]
                hours[start_of_the_hour(time)].add(facts["probe"])
            case "lost" if is_in_the_month:
                self.losses.add(start_of_the_hour(time))
            case "admin" if facts["action"] == "tenant remove" and facts["tenant"] in self._ids:
                self._requests.execute("DELETE FROM requests")  # an earlier holder of its name's
                self.unlisted_refusals = 0

    def requests(self) -> Iterator[tuple[float, Json]]:
        """One that came as the month turned belongs to the month that it was charged to."""
        query = "SELECT time, record FROM requests WHERE day LIKE ? ORDER BY rowid"
        for began, record in self._requests.execute(query, [f"{self._month}-%"]):
            yield began, json.loads(record)

    def _is_its_own(self, time: float, facts: Json) -> bool:
        """An entry that has only a name, from before the tenant was made, is another's."""
        identity = facts.get("tenant_id") or facts["tenant"]
        is_by_name = identity in self._ids and time >= self._tenant.created
        return identity == self._tenant.id or is_by_name

    def _begin(self, time: float, facts: Json) -> None:
        record = {"type": "request", "id": facts["id"], "time": when(time)}
        record |= {name: facts.get(name) for name in ("key_id", "model", "role")}
        record |= dict.fromkeys((*_OF_A_RESPONSE, "cost", "replay"))
        record["outcome"] = "unknown" if facts["model"] else "refused"
        row = (facts["id"], time, timestamp(time)[:10], json.dumps(record))
        self._requests.execute("INSERT OR IGNORE INTO requests VALUES (?, ?, ?, ?)", row)

    def _update(self, request: str, changes: Json, day: str | None = None) -> None:
        query = "SELECT record FROM requests WHERE id = ?"
        if found := self._requests.execute(query, [request]).fetchone():
            update = "UPDATE requests SET record = ?, day = coalesce(?, day) WHERE id = ?"
            record = json.dumps(json.loads(found[0]) | changes)
            self._requests.execute(update, [record, day, request])


def _is_a_routine_pass(probe: Json) -> bool:
    """The others were set off by some tenant's request."""
    is_routine = "incident" not in probe and probe["probe"] != SAME_SHAPE
    return is_routine and probe["verdict"] == "no_leak_found"


def _checks_of(runtime: _Runtime, passed: dict[int, set[str]]) -> Iterator[Json]:
    model, role = runtime
    for day in sorted({hour // _DAY for hour in passed}):
        hours = sorted(hour for hour in passed if hour // _DAY == day)
        yield {
            "type": "checks",
            "model": model,
            "role": role,
            "day": timestamp(day * _DAY)[:10],
            "hours": [hour % _DAY // _HOUR for hour in hours],
            "probes": sorted({probe for hour in hours for probe in passed[hour]}),
        }


def _unchecked_hours(
    runtime: _Runtime, requests: Counter[int], passed: dict[int, set[str]]
) -> Iterator[Json]:
    model, role = runtime
    unchecked = requests.keys() - passed.keys()
    for start in sorted(hour for hour in unchecked if hour - _HOUR not in unchecked):
        end = start
        while end in unchecked:
            end += _HOUR
        count = sum(requests[hour] for hour in range(start, end, _HOUR))
        gap = _gap(start, end, "no probe of the sentinel's passed")
        yield gap | {"model": model, "role": role, "requests": count}


def _gap(start: float, end: float, cause: str) -> Json:
    return {"type": "gap", "from": timestamp(start), "until": timestamp(end), "cause": cause}


def _incidents_of(store: Store, tenant: Tenant, month: Month, models: set[str]) -> Iterator[Json]:
    """With later ones, whose windows may reach back. A summary is left out: it may name anyone."""
    notices = store.notices.of(tenant.id)
    for incident in store.models.incidents():
        its_notices = [one.id for one in notices if one.incident == incident.id]
        is_relevant = incident.is_in_the_gateway or incident.model in models or its_notices
        if is_relevant and (incident.closed or math.inf) >= month.start:
            yield {
                "type": "incident",
                "id": incident.id,
                "model": None if incident.is_in_the_gateway else incident.model,
                "detector": incident.details["detector"],
                "opened": timestamp(incident.opened),
                "closed": timestamp(incident.closed),
                "notices": its_notices,
            }
