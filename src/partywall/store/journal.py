"""Journal commits one gateway's ledger entries together with the charges that they record.

SQLite has one writer anyway, so there a commit goes straight into the chain and the usage. On
PostgreSQL it goes to the inbox. What a stopping gateway cannot commit is set aside in the data
folder, for the next that starts.
"""

import os
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from partywall.errors import SetupError
from partywall.store.batches import BatchWriter
from partywall.store.database import Database
from partywall.store.inbox import ChargedTo
from partywall.store.ledger import Entry, Ledger
from partywall.store.poster import Poster
from partywall.store.usage import UsageKey, add_charges, add_charges_bare, summed

SET_ASIDE = "unwritten-{}.json"


@dataclass
class JournalBatch:
    number: int  # from 1, with no gaps
    entries: list[Entry] = field(default_factory=list)
    charges: defaultdict[UsageKey, Counter[str]] = field(
        default_factory=lambda: defaultdict(Counter)
    )


class _SetAside(BaseModel):
    format: Literal[1] = 1
    writer: str
    batches: Sequence[tuple[int, list[Entry], Sequence[tuple[ChargedTo, Counter[str]]]]]


class Journal:
    def __init__(self, database: Database, ledger: Ledger, folder: Path) -> None:
        self._database = database
        self._ledger = ledger
        self._folder = folder
        self._writer = BatchWriter(database)
        self._poster = Poster(database, ledger.key)
        self.uses_the_inbox = not database.has_one_writer

    def commit(self, batch: JournalBatch) -> None:
        """After an error, try the same batch again: it may have been committed all the same."""
        self._commit_as(self._writer, batch)

    async def commit_directly(self, batch: JournalBatch) -> bool:
        """For PostgreSQL, with no thread. Unless it returns True, `commit` the same batch."""
        writer = self._writer.name
        return await self._poster.post_directly(writer, batch.number, batch.entries, batch.charges)

    def chain(self) -> bool:
        """A little of the inbox, whoever's it is. Returns whether there is more to do."""
        return self._ledger.chain_some()

    def commit_at_once(self, batch: JournalBatch) -> bool:
        """Spares each request a thread and an ORM. If it returns False, nothing was written."""
        try:
            if self.uses_the_inbox or (connection := self._database.impatient_sqlite()) is None:
                return False
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                self._ledger.append_bare(connection, batch.entries)
                add_charges_bare(connection, batch.charges)
        except (sqlite3.Error, SetupError):
            return False
        return True

    def set_aside(self, batches: Sequence[JournalBatch]) -> Path:
        """Each keeps its writer and number, so one that was committed after all counts once."""
        parts = [(batch.number, batch.entries, list(batch.charges.items())) for batch in batches]
        path = self._folder / SET_ASIDE.format(self._writer.name)
        draft = path.with_suffix(".draft")
        try:
            with draft.open("w") as file:
                file.write(_SetAside(writer=self._writer.name, batches=parts).model_dump_json())
                file.flush()
                os.fsync(file.fileno())
            return draft.replace(path)
        except OSError as error:
            raise SetupError(f"cannot write {path}: {error.strerror}") from error

    def commit_all_set_aside(self) -> None:
        for path in sorted(self._folder.glob(SET_ASIDE.format("*"))):
            try:
                kept = _SetAside.model_validate_json(path.read_bytes())
                writer = BatchWriter(self._database, kept.writer)
                for number, entries, charges in kept.batches:
                    with self._database.reading() as connection:
                        batch = JournalBatch(number, entries, summed(connection, charges))
                    self._commit_as(writer, batch)
                path.unlink()
            except FileNotFoundError:  # another gateway was first
                continue
            except (OSError, ValidationError) as error:
                reason = error.strerror if isinstance(error, OSError) else "it is damaged"
                cure = "mend it, or move it away and lose them"
                raise SetupError(f"cannot take the charges in {path}: {reason}; {cure}") from None

    def _commit_as(self, writer: BatchWriter, batch: JournalBatch) -> None:
        if self.uses_the_inbox:
            post = self._poster.post if writer is self._writer else self._poster.post_for_another
            post(writer.name, batch.number, batch.entries, batch.charges)
            return
        with self._database.writing() as connection:
            if writer.is_new(connection, batch.number):
                self._ledger.append_within(connection, batch.entries)
                add_charges(connection, batch.charges)
