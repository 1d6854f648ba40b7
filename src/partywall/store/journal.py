"""Journal commits one gateway's ledger entries together with the charges that they record."""

import sqlite3
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from partywall.errors import SetupError
from partywall.store.batches import BatchWriter
from partywall.store.database import Database
from partywall.store.ledger import Entry, Ledger
from partywall.store.usage import DailyUsage, UsageKey


@dataclass
class JournalBatch:
    number: int  # each is higher than the last
    entries: list[Entry] = field(default_factory=list)
    charges: defaultdict[UsageKey, Counter[str]] = field(
        default_factory=lambda: defaultdict(Counter)
    )


class Journal:
    def __init__(self, database: Database, ledger: Ledger, usage: DailyUsage) -> None:
        self._database = database
        self._ledger = ledger
        self._usage = usage
        self._writer = BatchWriter(database)

    def commit(self, batch: JournalBatch) -> None:
        """After an error, try the same batch again: it may have been committed all the same."""
        with self._database.writing() as connection:
            if self._writer.is_new(connection, batch.number):
                self._ledger.append_within(connection, batch.entries)
                self._usage.add_within(connection, batch.charges)

    def commit_at_once(self, batch: JournalBatch) -> bool:
        """Spares each request a thread and an ORM. If it returns False, nothing was written."""
        try:
            if (connection := self._database.impatient_sqlite()) is None:
                return False
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                self._ledger.append_bare(connection, batch.entries)
                self._usage.add_bare(connection, batch.charges)
        except (sqlite3.Error, SetupError):
            return False
        return True
