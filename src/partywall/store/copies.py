"""Copies a whole store, as of one moment, to a SQLite file and back."""

import sqlite3
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from partywall.errors import ConflictError
from partywall.store import schema
from partywall.store.database import ROWS_PER_READ, SQLITE_FILE, Database, StoreError

# They tell of gateways and engines that are running, by a clock that another store would not have.
_PASSING = (schema.gateways, schema.claims, schema.running, schema.allowances, schema.admissions)


def copy_to_a_folder(source: Database, folder: Path) -> None:
    """It only reads, and so holds up no request."""
    if source.file is None:
        with closing(Database(folder)) as copy:
            copy_rows(source, copy)
        return
    try:
        with (
            closing(sqlite3.connect(source.file)) as original,
            closing(sqlite3.connect(folder / SQLITE_FILE)) as file,
        ):
            original.backup(file)
    except sqlite3.Error as error:
        raise StoreError(f"cannot copy {source.file}: {error}") from error


def copy_rows(source: Database, target: Database) -> None:
    """In one transaction, into a store that has nothing."""
    with source.reading() as reader, target.writing() as writer:
        if writer.scalar(sa.select(schema.revision)) or writer.scalar(
            schema.ledger.select().limit(1)
        ):
            raise ConflictError("the config's database is in use; restore into an empty one")
        for table in schema.metadata.sorted_tables:
            writer.execute(sa.delete(table))
            rows = reader.execute(table.select().execution_options(yield_per=ROWS_PER_READ))
            for some in rows.mappings().partitions():
                writer.execute(table.insert(), list(map(dict, some)))


def forget_what_was_running(database: Database) -> None:
    with database.writing() as connection:
        for table in _PASSING:
            connection.execute(sa.delete(table))
