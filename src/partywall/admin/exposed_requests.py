"""The requests in an incident's window, by tenant. They are kept on disk: there may be millions."""

import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_SCHEMA = """
CREATE TABLE requests (number INTEGER PRIMARY KEY, id, time, name, identity, replay DEFAULT '');
CREATE INDEX by_id ON requests (id);
CREATE INDEX by_tenant ON requests (identity, replay);
"""


@dataclass(frozen=True, slots=True)
class RequestIds:
    """One tenant's, in the ledger's order. They are read anew each time."""

    database: sqlite3.Connection
    identity: str
    condition: str

    def __iter__(self) -> Iterator[str]:
        return (request for request, _ in self.with_replays())

    def __len__(self) -> int:
        return int(self._select("count(*)").fetchone()[0])

    def with_replays(self) -> Iterator[tuple[str, str]]:
        return self._select("id, replay", "ORDER BY number")

    def _select(self, columns: str, order: str = "") -> sqlite3.Cursor:
        query = f"SELECT {columns} FROM requests WHERE identity = ? AND {self.condition} {order}"
        return self.database.execute(query, [self.identity])


class ExposedTenant(NamedTuple):
    name: str
    identity: str


class ExposedRequests:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a file that is deleted on closing
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def add(self, number: int, request: str, time: float, tenant: ExposedTenant) -> None:
        row = (number, request, time, *tenant)
        self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, '')", row)

    def number_of(self, request: str) -> int | None:
        query = "SELECT min(number) FROM requests WHERE id = ?"
        number: int | None = self._database.execute(query, [request]).fetchone()[0]
        return number

    def note_replay(self, request: str, outcome: str) -> None:
        self._database.execute("UPDATE requests SET replay = ? WHERE id = ?", [outcome, request])

    def change_identity(self, old: str, new: str) -> None:
        self._database.execute("UPDATE requests SET identity = ? WHERE identity = ?", [new, old])

    def first_since(self, time: float) -> int | None:
        query = "SELECT min(number) FROM requests WHERE time >= ?"
        number: int | None = self._database.execute(query, [time]).fetchone()[0]
        return number

    def drop_before(self, number: int) -> int:
        return self._database.execute("DELETE FROM requests WHERE number < ?", [number]).rowcount

    def drop_outside(self, start: float, end: float) -> int:
        query = "DELETE FROM requests WHERE time NOT BETWEEN ? AND ?"
        return self._database.execute(query, [start, end]).rowcount

    def times(self) -> list[float]:
        """The earliest and the latest, if there are any."""
        ends = self._database.execute("SELECT min(time), max(time) FROM requests").fetchone()
        return [time for time in ends if time is not None]

    def tenants(self) -> list[ExposedTenant]:
        query = "SELECT name, identity FROM requests GROUP BY identity ORDER BY name, min(number)"
        return [ExposedTenant(*row) for row in self._database.execute(query)]

    def of(self, identity: str, replay: str | None = None, *, but: bool = False) -> RequestIds:
        """All of a tenant's; or those whose replay had that outcome; or all `but` those."""
        condition = "true" if replay is None else f"replay {'!=' if but else '='} '{replay}'"
        return RequestIds(self._database, identity, condition)
