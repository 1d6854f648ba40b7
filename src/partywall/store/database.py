"""Opens the database, brings its tables up to date, and translates its errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from partywall.errors import SetupError, first_line
from partywall.store import schema

_SECONDS_TO_WAIT_FOR_A_LOCK = 10


class StoreError(SetupError):
    """The database cannot be reached or used."""


class Database:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "partywall.db"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # It holds the secrets from which domains are derived.
            if not self._path.exists():
                os.close(os.open(self._path, os.O_CREAT, 0o600))
        except OSError as error:
            reason = "it is a file" if folder.is_file() else error.strerror
            raise SetupError(f"cannot use {folder} as the data folder: {reason}") from error
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(self._path)),
            # The driver's own transactions leave out reads and DDL, so `_transaction` begins them.
            connect_args={"isolation_level": None, "timeout": _SECONDS_TO_WAIT_FOR_A_LOCK},
            hide_parameters=True,
        )
        sa.event.listen(self._engine, "connect", _configure)
        self._migrate()

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._transaction("BEGIN") as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self._transaction("BEGIN IMMEDIATE") as connection:
            yield connection

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(begin)
                yield connection
        except DBAPIError as error:
            reason = first_line(error.orig or error)
            raise StoreError(f"cannot use the database {self._path}: {reason}") from error

    def _migrate(self) -> None:
        with self.reading() as connection:
            if _version(connection) == schema.VERSION:
                return
        # Imported late: it takes longer than most commands do.
        from alembic import command
        from alembic.config import Config

        with self.writing() as connection:
            if _version(connection) > schema.VERSION:
                raise StoreError(f"{self._path} was written by a newer Partywall; upgrade this one")
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", "partywall.store:migrations")
            command.upgrade(config, schema.VERSION)


def _configure(connection: sa.engine.interfaces.DBAPIConnection, _: object) -> None:
    cursor = connection.cursor()
    # secure_delete: a secret that was rotated does not linger in a free page.
    for pragma in ("foreign_keys = ON", "secure_delete = ON"):
        cursor.execute(f"PRAGMA {pragma}")
    cursor.close()


def _version(connection: sa.Connection) -> str:
    if not sa.inspect(connection).has_table("alembic_version"):
        return ""
    return str(connection.scalar(sa.text("SELECT version_num FROM alembic_version")) or "")
