"""The store's parts, over one database."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from partywall.store.admissions import Admissions
from partywall.store.allowances import Allowances
from partywall.store.database import Database
from partywall.store.fleet import Fleet
from partywall.store.journal import Journal
from partywall.store.ledger import Ledger
from partywall.store.model_store import ModelStore
from partywall.store.tenant_store import TenantStore
from partywall.store.usage import DailyUsage


class Store:
    def __init__(self, database: Database, folder: Path) -> None:
        self.folder = folder
        self.ledger = Ledger(database, folder)
        self.tenants = TenantStore(database, self.ledger)
        self.models = ModelStore(database, self.ledger)
        self.fleet = Fleet(database)
        self.admissions = Admissions(database)
        self.allowances = Allowances(database)
        self.usage = DailyUsage(database)
        self._database = database

    def new_journal(self) -> Journal:
        """For a gateway that is starting. It first finishes what earlier ones left."""
        journal = Journal(self._database, self.ledger, self.folder)
        journal.commit_all_set_aside()
        return journal


@contextmanager
def open_store(folder: Path, url: str | None = None, *, create: bool = True) -> Iterator[Store]:
    with closing(Database(folder, url, create=create)) as database:
        yield Store(database, folder)
