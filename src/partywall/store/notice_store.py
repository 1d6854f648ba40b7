"""NoticeStore owns the notices that tenants have been given, each with its list of requests."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice

import sqlalchemy as sa

from partywall.json_values import Json
from partywall.store import schema
from partywall.store.changes import ChangeLog
from partywall.store.model_store import Incident

REQUESTS_IN_A_PART = 1000
_notices = schema.notices
_requests = schema.notice_requests


@dataclass(frozen=True)
class Notice:
    id: str
    incident: str
    model: str
    text: str
    tenant_id: str
    requests: int
    published: float


class NoticeStore:
    def __init__(self, log: ChangeLog) -> None:
        self._database = log.database
        self._log = log

    def publish(
        self, incident: Incident, tenant_id: str, text: str, requests: Callable[[], Iterable[Json]]
    ) -> Notice:
        """If it says what the tenant's latest of this incident does, that is returned."""
        content = hashlib.sha256(json.dumps([incident.id, tenant_id, text]).encode())
        count = 0
        for part in _in_parts(requests()):
            content.update(json.dumps(part).encode())
            count += len(part)
        earlier = [one for one in self.of(tenant_id) if one.incident == incident.id]
        stem = f"notice_{content.hexdigest()[:16]}"
        if earlier and earlier[-1].id.startswith(stem):
            return earlier[-1]
        identity = f"{stem}_{len(earlier) + 1}"
        notice = Notice(identity, incident.id, incident.model, text, tenant_id, count, time.time())
        # Nobody reads these until the notice is there, so each can be a short transaction.
        for number, part in enumerate(_in_parts(requests())):
            with self._database.writing("notices") as connection:
                row = {"notice": identity, "part": number, "requests": part}
                self._database.is_first_to_insert(connection, _requests, **row)
        with self._database.writing() as connection:
            if self._database.is_first_to_insert(connection, _notices, **asdict(notice)):
                facts = {"incident": incident.id, "notice": identity, "requests": count}
                facts["sha256"] = content.hexdigest()
                self._log.record_for(connection, tenant_id, "notice publish", {}, **facts)
        return notice

    def of(self, tenant_id: str) -> list[Notice]:
        return self._select(_notices.c.tenant_id == tenant_id)

    def about(self, incident: str) -> list[Notice]:
        return self._select(_notices.c.incident == incident)

    def requests_in(self, notice: Notice, part: int) -> list[Json]:
        place = (_requests.c.notice == notice.id) & (_requests.c.part == part)
        with self._database.reading() as connection:
            return connection.scalar(sa.select(_requests.c.requests).where(place)) or []

    def _select(self, match: sa.ColumnElement[bool]) -> list[Notice]:
        query = sa.select(_notices).where(match).order_by("published", "id")
        with self._database.reading() as connection:
            return [Notice(*row) for row in connection.execute(query)]


def _in_parts(requests: Iterable[Json]) -> Iterator[list[Json]]:
    rest = iter(requests)
    while part := list(islice(rest, REQUESTS_IN_A_PART)):
        yield part
