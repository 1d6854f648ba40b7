"""Opens the database, brings its tables up to date, and translates its errors.

In both SQLite and PostgreSQL, a reader sees one moment and there is one writer at a time.
"""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError

from partywall.errors import SetupError, first_line
from partywall.store import schema

ROWS_PER_READ = 2000

_SECONDS_TO_WAIT_FOR_A_LOCK = 10
_WRITERS_LOCK = 0x7061727479
# In KB. Each connection would otherwise fill 2 MB with ledger entries that it never reads again.
_SMALL_CACHE = "cache_size = -256"
_BEGIN = {
    "sqlite": ("BEGIN", "BEGIN IMMEDIATE"),
    "postgresql": (
        "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY",
        # A gateway that freezes while it writes must not hold up the others for long.
        f"SELECT set_config('lock_timeout', '{_SECONDS_TO_WAIT_FOR_A_LOCK}s', true), "
        "set_config('idle_in_transaction_session_timeout', '5s', true), "
        f"pg_advisory_xact_lock({_WRITERS_LOCK})",
    ),
}


class StoreError(SetupError):
    """The database cannot be reached or used."""


class Database:
    def __init__(self, folder: Path, url: str | None = None, *, create: bool = True) -> None:
        """PostgreSQL at `url`, or else SQLite in the folder."""
        self._engine = _postgresql(url) if url else _sqlite(folder, create)
        where = self._engine.url
        self._name = f"{where.database} at {where.host or 'localhost'}" if url else where.database
        self._begin_reading, self._begin_writing = _BEGIN[self._engine.name]
        self._inode = None if url else _inode_of(str(self._name))
        self._impatient: sqlite3.Connection | None = None
        self._migrate(create)

    def close(self) -> None:
        if self._impatient:
            self._impatient.close()
        self._engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._transaction(self._begin_reading) as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self._transaction(self._begin_writing) as connection:
            yield connection

    @contextmanager
    def changing(self) -> Iterator[sa.Connection]:
        """For settings: running servers are told, and it is on the disk before this returns."""
        with self.writing() as connection:
            connection.execute(
                sa.update(schema.revision).values(number=schema.revision.c.number + 1)
            )
            yield connection
        if self._engine.name == "sqlite":
            with suppress(OSError), Path(f"{self._name}-wal").open("rb") as log:
                os.fsync(log.fileno())

    def impatient_sqlite(self) -> sqlite3.Connection | None:
        """A bare connection, for one thread, that never waits for a lock. None for PostgreSQL."""
        if self._engine.name != "sqlite":
            return None
        self._require_the_same_file()
        if self._impatient is None:
            connection = sqlite3.connect(
                str(self._name), timeout=0, isolation_level=None, check_same_thread=False
            )
            for pragma in ("synchronous = NORMAL", _SMALL_CACHE):
                connection.execute(f"PRAGMA {pragma}")
            self._impatient = connection
        return self._impatient

    def upsert(self, table: sa.Table) -> Any:
        """An insert that takes `on_conflict_do_update`, which each dialect has for itself."""
        return import_module(f"sqlalchemy.dialects.{self._engine.name}").insert(table)

    def now(self, connection: sa.Connection) -> float:
        """For durations, by one clock whichever gateway asks. It may start again, or step."""
        # All who share a SQLite file are on one machine, and so share its monotonic clock.
        if self._engine.name == "sqlite":
            return time.monotonic()
        return float(connection.scalar(sa.text("SELECT extract(epoch FROM clock_timestamp())")))

    def _require_the_same_file(self) -> None:
        """SQLite would go on writing to a deleted file, where nobody could ever read it."""
        if self._inode is not None and _inode_of(str(self._name)) != self._inode:
            cure = "put it back from a backup, and restart"
            raise StoreError(f"the database {self._name} has been deleted or replaced; {cure}")

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sa.Connection]:
        self._require_the_same_file()
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(begin)
                yield connection
        except (DBAPIError, sa.exc.TimeoutError) as error:
            reason = first_line(getattr(error, "orig", None) or error)
            raise StoreError(f"cannot use the database {self._name}: {reason}") from error

    def _migrate(self, create: bool) -> None:
        with self.reading() as connection:
            version = _version(connection)
        if version == schema.VERSION:
            return
        if not (version or create):
            raise _no_store(str(self._name))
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
    path = folder / "partywall.db"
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


def _postgresql(text: str) -> sa.Engine:
    try:
        url = sa.make_url(text).set(drivername="postgresql+psycopg")
    except (ArgumentError, ValueError):
        raise SetupError("database is not a URL like postgresql://user@host:5432/name") from None
    patience = {"connect_timeout": "3", "tcp_user_timeout": "5000"}
    return sa.create_engine(url.set(query={**patience, **url.query}), hide_parameters=True)


def _version(connection: sa.Connection) -> str:
    if not sa.inspect(connection).has_table("alembic_version"):
        return ""
    return str(connection.scalar(sa.text("SELECT version_num FROM alembic_version")) or "")
