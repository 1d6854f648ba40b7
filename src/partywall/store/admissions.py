"""Admissions owns each replica's latest admission, so that one gateway runs it for all.

A row with no result is a gateway's claim to be running one, and expires unless it is renewed.
"""

import time

import sqlalchemy as sa

from partywall.json_values import Json
from partywall.store import schema
from partywall.store.database import Database

# An expiry further off than this is from before the clock started again.
_LONGEST_WAIT = 600
_SECONDS_KEPT = 90 * 86_400
_rows = schema.admissions


class Admissions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def claim(
        self, replica: str, run: str, attempt: str, seconds: float, stale: str | None
    ) -> tuple[str, Json | None]:
        """The attempt that stands for this run of the engine, and its result if it has ended.

        That is `attempt` if no other does, or if the one that does is `stale`.
        """
        with self._database.writing() as connection:
            now = self._database.now(connection)
            row = connection.execute(sa.select(_rows).where(_rows.c.replica == replica)).first()
            lasts = row and (row.expires is None or now < row.expires < now + _LONGEST_WAIT)
            if row and lasts and row.run == run and row.attempt not in (attempt, stale):
                return row.attempt, row.result
            forgotten = _rows.c.written < time.time() - _SECONDS_KEPT
            connection.execute(sa.delete(_rows).where(forgotten | (_rows.c.replica == replica)))
            claim = {"run": run, "attempt": attempt, "expires": now + seconds}
            connection.execute(_rows.insert().values(replica=replica, written=time.time(), **claim))
            return attempt, None

    def extend(self, attempt: str, seconds: float | None, result: Json | None = None) -> None:
        """With no `seconds`, it stands for as long as that run of the engine lasts."""
        with self._database.writing() as connection:
            expires = None if seconds is None else self._database.now(connection) + seconds
            unfinished = (_rows.c.attempt == attempt) & _rows.c.result.is_(None)
            connection.execute(
                sa.update(_rows).where(unfinished).values(expires=expires, result=result)
            )
