"""Fleet owns what gateways tell each other and the commands: models' states, and replica leases.

Those rows expire unless they are renewed, so a gateway that dies leaves none. Only its signing key
and its claims to have sent an alert last. No lock here is the whole fleet's, so one gateway that
stalls cannot make the others seem dead.
"""

import time
from collections.abc import Sequence

import sqlalchemy as sa

from partywall.json_values import Json
from partywall.store import schema
from partywall.store.database import Database

SECONDS_BETWEEN_REPORTS = 4
_SECONDS_UNTIL_GONE = 3 * SECONDS_BETWEEN_REPORTS
_LONGEST_LEASE = 60
_gateways = schema.gateways
_leases = schema.claims


def is_live(now: float) -> sa.ColumnElement[bool]:
    """A report from the future is from before the clock started again."""
    return _gateways.c.seen.between(now - _SECONDS_UNTIL_GONE, now + _SECONDS_UNTIL_GONE)


class Fleet:
    def __init__(self, database: Database) -> None:
        self._database = database

    def report(self, gateway: str, models: Sequence[Json] | None) -> None:
        """With None, the gateway has stopped."""
        with self._database.writing(f"gateway {gateway}") as connection:
            now = self._database.now(connection)
            connection.execute(sa.delete(_gateways).where(_gateways.c.name == gateway))
            if models is not None:
                connection.execute(_gateways.insert().values(name=gateway, seen=now, models=models))
            _sweep(connection, _gateways, ~is_live(now))

    def reports(self) -> dict[str, list[Json]]:
        """By running gateway, the one heard from last first."""
        with self._database.reading() as connection:
            live = is_live(self._database.now(connection))
            query = sa.select(_gateways).where(live).order_by(_gateways.c.seen.desc())
            return {row.name: row.models for row in connection.execute(query)}

    def views_of(self, model: str) -> dict[str, Json]:
        return {
            g: r for g, records in self.reports().items() for r in records if r["name"] == model
        }

    def is_first_to_alert(self, event: str) -> bool:
        with self._database.counting() as connection:
            return self._database.is_first_to_insert(connection, schema.alerted, event=event)

    def publish_key(self, public: str) -> None:
        """One that signs receipts. It stays listed for good, since the receipts do not expire."""
        with self._database.writing("signing keys") as connection:
            row = {"public": public, "since": int(time.time())}
            self._database.is_first_to_insert(connection, schema.signing_keys, **row)

    def signing_keys(self) -> dict[str, int]:
        """With when each was first used."""
        query = sa.select(schema.signing_keys).order_by("since", "public")
        with self._database.reading() as connection:
            return {row.public: row.since for row in connection.execute(query)}

    def renew(self, replica: str, holder: str, seconds: int) -> int:
        with self._database.writing(f"replica {replica}") as connection:
            now = self._database.now(connection)
            current = _leases.c.expires.between(now, now + _LONGEST_LEASE)
            connection.execute(sa.delete(_leases).where(_leases.c.holder == holder))
            connection.execute(
                _leases.insert().values(replica=replica, holder=holder, expires=now + seconds)
            )
            _sweep(connection, _leases, ~current)
            holders = sa.select(sa.func.count()).where(_leases.c.replica == replica, current)
            return int(connection.execute(holders).scalar_one())

    def release(self, replica: str, holder: str) -> None:
        with self._database.writing(f"replica {replica}") as connection:
            connection.execute(sa.delete(_leases).where(_leases.c.holder == holder))


def _sweep(connection: sa.Connection, table: sa.Table, expired: sa.ColumnElement[bool]) -> None:
    """It waits for nobody, and comes after every other write. So it cannot deadlock."""
    key = table.primary_key.columns
    free = sa.select(*key).where(expired).with_for_update(skip_locked=True)
    connection.execute(sa.delete(table).where(sa.tuple_(*key).in_(free)))
