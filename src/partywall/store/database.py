"""Opens the database, brings its tables up to date, and translates its errors.

A reader sees one moment. SQLite has one writer at a time. PostgreSQL has one for each named lock,
and nothing that a request waits for takes the store's own, which guards settings and the ledger.
"""

import json
import math
import os
import secrets
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from partywall.errors import SetupError, UnavailableError, first_line
from partywall.store import schema

if TYPE_CHECKING:
    from partywall.store.direct_line import DirectLine

Transaction = AbstractContextManager[sa.Connection]

SQLITE_FILE = "partywall.db"
ROWS_PER_READ = 2000
# A node that takes longer over a trivial statement is left for another.
SECONDS_OF_SILENCE = 3.0

_SECONDS_TO_WAIT_FOR_A_LOCK = 10
_STORES_LOCK = 0x7061727479
# In KB. Each connection would otherwise fill 2 MB with ledger entries that it never reads again.
_SMALL_CACHE = "cache_size = -256"
_READ_ONLY = "25006"
_BEGIN_READING = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
# It changes nothing, and a read-only node refuses it.
_BEGIN_ON_THE_PRIMARY = (
    "BEGIN ISOLATION LEVEL REPEATABLE READ; UPDATE revision SET number = 0 WHERE false"
)
# A gateway that freezes while it writes must not hold up the others for long.
_BEGIN_WRITING = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; "
    f"SET LOCAL lock_timeout = '{_SECONDS_TO_WAIT_FOR_A_LOCK}s'; "
    "SET LOCAL idle_in_transaction_session_timeout = '5s'"
)


class StoreError(UnavailableError):
    """The database cannot be reached or used."""


class Database:
    def __init__(
        self, folder: Path, url: str | None = None, *, create: bool = True, upgrade: bool = True
    ) -> None:
        """PostgreSQL at `url`, or else SQLite in the folder."""
        self.has_one_writer = not url
        self._new_line: Callable[[], DirectLine] | None = None
        self._lines: list[DirectLine] = []
        self._joined = threading.local()
        if url:
            # Imported late: SQLite does not need the driver.
            from partywall.store import direct_line
            from partywall.store.nodes import Nodes

            nodes = Nodes(url)
            self._engine = nodes.new_engine()
            self._name = nodes.name
            self._new_line = lambda: direct_line.DirectLine(nodes)
        else:
            self._engine = _sqlite(folder, create)
            self._name = str(self._engine.url.database)
        self._inode = None if url else _inode_of(self._name)
        self._impatient: sqlite3.Connection | None = None
        try:
            self._migrate(create, upgrade)
        except SetupError:
            self.close()
            raise

    def close(self) -> None:
        if self._impatient:
            self._impatient.close()
        for line in self._lines:
            line.close()
        self._engine.dispose()

    def reading(self) -> Transaction:
        return self._transaction("BEGIN", _BEGIN_READING)

    @contextmanager
    def reading_the_latest(self) -> Iterator[sa.Connection]:
        """Never from a read-only node: that may have been left behind, with a revoked key live."""
        with self._transaction("BEGIN", _BEGIN_ON_THE_PRIMARY, SECONDS_OF_SILENCE) as connection:
            if self._engine.name != "sqlite":
                started = connection.scalar(sa.select(sa.func.pg_postmaster_start_time()))
                watched: Any = connection.connection.driver_connection
                watched.nodes.notice_a_new_server(watched, started)
            yield connection

    def writing(self, lock: str | None = None) -> Transaction:
        """Under the store's lock, or else under the one with that name."""
        key = _STORES_LOCK if lock is None else zlib.crc32(lock.encode())
        begin = f"{_BEGIN_WRITING}; SELECT pg_advisory_xact_lock({key})"
        return self._transaction("BEGIN IMMEDIATE", begin)

    @contextmanager
    def writing_if_free(self) -> Iterator[sa.Connection | None]:
        """Under the store's lock, or None if another has that."""
        with self._transaction("BEGIN IMMEDIATE", _BEGIN_WRITING) as connection:
            attempt = sa.select(sa.func.pg_try_advisory_xact_lock(_STORES_LOCK))
            is_free = self._engine.name == "sqlite" or connection.scalar(attempt)
            yield connection if is_free else None

    def counting(self) -> Transaction:
        """For counts that soon expire. It takes no lock, and waits for no disk or standby."""
        begin = f"{_BEGIN_WRITING}; SET LOCAL synchronous_commit = off"
        return self._transaction("BEGIN IMMEDIATE", begin)

    def one_statement(self, patience: float) -> Transaction:
        """A write that needs no lock, in one round trip."""
        return self._transaction("BEGIN IMMEDIATE", None, patience)

    @contextmanager
    def changing(self) -> Iterator[sa.Connection]:
        """For settings: running servers are told, and it is on the disk before this returns."""
        with self.writing() as connection:
            # After a failover that lost a change, the next must not come to the same number.
            raised = schema.revision.c.number + 1 + secrets.randbelow(2**24)
            connection.execute(sa.update(schema.revision).values(number=raised))
            yield connection
        if self._engine.name == "sqlite":
            with suppress(OSError), Path(f"{self._name}-wal").open("rb") as log:
                os.fsync(log.fileno())

    @contextmanager
    def as_one_change(self) -> Iterator[sa.Connection]:
        """Every transaction that this thread begins inside is part of this one."""
        with self.changing() as connection:
            self._joined.connection = connection
            try:
                yield connection
            finally:
                del self._joined.connection

    @property
    def file(self) -> Path | None:
        """None for PostgreSQL."""
        return Path(self._name) if self.has_one_writer else None

    def impatient_sqlite(self) -> sqlite3.Connection | None:
        """A bare connection, for one thread, that never waits for a lock. None for PostgreSQL."""
        if self._engine.name != "sqlite":
            return None
        self._require_the_same_file()
        if self._impatient is None:
            connection = sqlite3.connect(
                self._name, timeout=0, isolation_level=None, check_same_thread=False
            )
            for pragma in ("synchronous = NORMAL", _SMALL_CACHE):
                connection.execute(f"PRAGMA {pragma}")
            self._impatient = connection
        return self._impatient

    def new_direct_line(self) -> "DirectLine | None":
        """None for SQLite."""
        if self._new_line is None:
            return None
        self._lines.append(self._new_line())
        return self._lines[-1]

    def upsert(self, table: sa.Table) -> Any:
        """An insert that takes `on_conflict_do_update`, which each dialect has for itself."""
        return import_module(f"sqlalchemy.dialects.{self._engine.name}").insert(table)

    def replacing(self, table: sa.Table) -> sa.Insert:
        """An insert that overwrites the row with the same primary key."""
        insert = self.upsert(table)
        rest = {c.name: insert.excluded[c.name] for c in table.columns if not c.primary_key}
        key = list(table.primary_key)
        return cast(sa.Insert, insert.on_conflict_do_update(index_elements=key, set_=rest))

    def is_first_to_insert(self, connection: sa.Connection, table: sa.Table, **row: Any) -> bool:
        """A row that has the same primary key is left as it is."""
        insert = self.upsert(table).values(row).on_conflict_do_nothing()
        return connection.execute(insert.returning(*table.primary_key)).first() is not None

    def insert_many(
        self, connection: sa.Connection, table: sa.Table, rows: list[dict[str, Any]]
    ) -> None:
        """PostgreSQL gets them as one value: its driver is slow to send each for itself."""
        if self._engine.name == "sqlite":
            connection.execute(table.insert(), rows)
        else:
            records = f"json_populate_recordset(NULL::{table.name}, %s)"
            statement = f"INSERT INTO {table.name} SELECT * FROM {records}"
            connection.exec_driver_sql(statement, (json.dumps(rows),))

    def now(self, connection: sa.Connection) -> float:
        """For durations, by one clock whichever gateway asks. It may start again, or step."""
        # All who share a SQLite file are on one machine, and so share its monotonic clock.
        if self._engine.name == "sqlite":
            return time.monotonic()
        return float(connection.scalar(sa.text("SELECT extract(epoch FROM clock_timestamp())")))

    def _require_the_same_file(self) -> None:
        """SQLite would go on writing to a deleted file, where nobody could ever read it."""
        if self._inode is not None and _inode_of(self._name) != self._inode:
            cure = "put it back from a backup, and restart"
            raise StoreError(f"the database {self._name} has been deleted or replaced; {cure}")

    @contextmanager
    def _transaction(
        self, in_sqlite: str, in_postgresql: str | None, patience: float = math.inf
    ) -> Iterator[sa.Connection]:
        """Takes the statements that begin it."""
        if joined := getattr(self._joined, "connection", None):
            yield joined
            return
        self._require_the_same_file()
        try:
            with self._engine.begin() as connection:
                if self._engine.name == "sqlite":
                    connection.exec_driver_sql(in_sqlite)
                else:
                    watched: Any = connection.connection.driver_connection
                    watched.patience = patience
                    if in_postgresql:
                        connection.exec_driver_sql(in_postgresql)
                yield connection
        except (DBAPIError, sa.exc.TimeoutError) as error:
            cause = getattr(error, "orig", None) or error
            is_read_only = getattr(cause, "sqlstate", None) == _READ_ONLY
            reason = "it is read-only" if is_read_only else first_line(cause)
            raise StoreError(f"cannot use the database {self._name}: {reason}") from error

    def _migrate(self, create: bool, upgrade: bool) -> None:
        with self.reading() as connection:
            version = _version(connection)
        if version == schema.VERSION:
            return
        if not (version or create):
            raise _no_store(self._name)
        if version < schema.VERSION and not upgrade:
            cure = "use that one, or sqlite3's .backup or pg_dump"
            raise SetupError(
                f"{self._name} is an earlier Partywall's, and is left as it is; {cure}"
            )
        # Imported late: it takes longer than most commands do.
        from alembic import command
        from alembic.config import Config

        with self.writing() as connection:
            if _version(connection) > schema.VERSION:
                raise StoreError(f"{self._name} was written by a newer Partywall; upgrade this one")
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", "partywall.store:migrations")
            command.upgrade(config, schema.VERSION)


def _no_store(place: str) -> SetupError:
    makers = "`partywall serve` or `partywall tenant add` makes one"
    return SetupError(f"there is no store in {place}; check --data and --config, or else {makers}")


def _inode_of(path: str) -> int | None:
    try:
        return os.stat(path).st_ino  # noqa: PTH116 - every request pays for this
    except OSError:
        return None


def _sqlite(folder: Path, create: bool) -> sa.Engine:
    path = folder / SQLITE_FILE
    try:
        if not (create or path.exists() or folder.is_file()):
            raise _no_store(str(folder))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # It holds the secrets from which domains are derived.
        if not path.exists():
            os.close(os.open(path, os.O_CREAT, 0o600))
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise SetupError(f"cannot use {folder} as the data folder: {reason}") from error
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        # The driver's own transactions leave out reads and DDL, so `_transaction` begins them.
        connect_args={"isolation_level": None, "timeout": _SECONDS_TO_WAIT_FOR_A_LOCK},
        hide_parameters=True,
    )
    sa.event.listen(engine, "connect", _configure_sqlite)
    return engine


def _configure_sqlite(connection: sa.engine.interfaces.DBAPIConnection, _: object) -> None:
    cursor = connection.cursor()
    # secure_delete: a secret that was rotated does not linger in a free page.
    for pragma in ("foreign_keys = ON", "secure_delete = ON", _SMALL_CACHE):
        cursor.execute(f"PRAGMA {pragma}")
    # A commit then outlives the process without waiting for the disk, which every request would.
    deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_A_LOCK
    while True:
        try:
            cursor.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:  # this pragma does not wait for a lock
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    cursor.execute("PRAGMA synchronous = NORMAL")
    cursor.close()


def _version(connection: sa.Connection) -> str:
    if not sa.inspect(connection).has_table("alembic_version"):
        return ""
    return str(connection.scalar(sa.text("SELECT version_num FROM alembic_version")) or "")
