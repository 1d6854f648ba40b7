"""Erases a customer's name, contact, labels and notices. What remains is under a random id.

No entry of the ledger changes, so it verifies as it did.
"""

import sqlite3
import time
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from partywall.errors import NotFoundError, UnavailableError
from partywall.store import schema
from partywall.store.changes import ChangeLog
from partywall.store.identities import ids_meant_by, names_in

# Those that hold a name or a contact, each before any that refers to it.
_PERSONAL = ["tenants", "keys", "allowances", "running"]
_PERSONAL += ["identities", "erasables", "retries", "notices"]
_SECONDS_TO_EMPTY_THE_LOG = 30
_SECONDS_WRITERS_WAIT = 0.1


class Erased(NamedTuple):
    ids: list[str]
    entries_with_the_name: int  # written before migration 0008, and so beyond erasing


def erase(log: ChangeLog, name_or_id: str) -> Erased:
    database = log.database
    try:
        with database.changing() as connection:
            ids = ids_meant_by(connection, name_or_id, every_holder=True)
            names = set(names_in(connection, ids).by_id.values())
            _delete(connection, ids, names)
            if database.file:
                _rebuild(_PERSONAL, connection)
            for identity in ids:
                log.record_for(connection, identity, "tenant erase", {})
    except NotFoundError:
        _empty_the_log(database.file)  # an earlier attempt may have got no further
        raise
    _empty_the_log(database.file)
    named = sa.or_(False, *(_holds(schema.ledger.c.details, f'"tenant":"{n}"') for n in names))
    with database.reading() as connection:
        count = connection.scalar(sa.select(sa.func.count(schema.ledger.c.number)).where(named))
    return Erased(ids, count or 0)


def _holds(column: sa.Column[str], text: str) -> sa.ColumnElement[bool]:
    return column.contains(text, autoescape=True)


def _delete(connection: sa.Connection, ids: Collection[str], names: Collection[str]) -> None:
    notices = schema.notices
    theirs = sa.select(notices.c.id).where(notices.c.tenant_id.in_(ids))
    answers = [_holds(schema.retries.c.response, f'"tenant": "{name}"') for name in names]
    for table, match in (
        (schema.tenants, schema.tenants.c.id.in_(ids)),
        (schema.erasables, schema.erasables.c.tenant_id.in_(ids)),
        (schema.notice_requests, schema.notice_requests.c.notice.in_(theirs)),
        (notices, notices.c.tenant_id.in_(ids)),
        (schema.retries, sa.or_(False, *answers)),
    ):
        connection.execute(sa.delete(table).where(match))
    identities = sa.update(schema.identities).where(schema.identities.c.id.in_(ids))
    connection.execute(identities.values(name=None, former_id=None))


def _rebuild(tables: list[str], connection: sa.Connection) -> None:
    """SQLite zeroes a deleted row, but not the stale copies left where pages were rebalanced.

    It does zero the pages of a dropped table. VACUUM would stop every request for as long as it
    takes to copy the ledger.
    """
    run = connection.exec_driver_sql
    rows = {table: list(map(tuple, run(f"SELECT * FROM {table}"))) for table in tables}
    query = "SELECT sql FROM sqlite_master WHERE tbl_name = ? AND sql NOTNULL ORDER BY type DESC"
    statements = [sql for table in tables for sql in run(query, (table,)).scalars()]
    for table in reversed(tables):
        run(f"DROP TABLE {table}")
    for statement in statements:
        run(statement)
    for table in filter(rows.get, tables):
        run(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[table][0]))})", rows[table])


def _empty_the_log(file: Path | None) -> None:
    """SQLite's write-ahead log has earlier versions of the pages."""
    if file is None:
        return
    deadline = time.monotonic() + _SECONDS_TO_EMPTY_THE_LOG
    try:
        with closing(sqlite3.connect(file, timeout=_SECONDS_WRITERS_WAIT)) as connection:
            while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                if time.monotonic() > deadline:
                    raise _left_in_the_log(file, "a long read, such as an export, is under way")
                time.sleep(4 * _SECONDS_WRITERS_WAIT)
    except sqlite3.Error as error:
        raise _left_in_the_log(file, str(error)) from error


def _left_in_the_log(file: Path, cause: str) -> UnavailableError:
    return UnavailableError(f"what was erased may still be in {file}-wal: {cause}; erase it again")
