"""The store's parts, over one database."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import copy
from pathlib import Path

from partywall.store.admissions import Admissions
from partywall.store.allowances import Allowances
from partywall.store.changes import Actor, ChangeLog
from partywall.store.credential_store import CredentialStore
from partywall.store.database import Database
from partywall.store.fleet import Fleet
from partywall.store.journal import Journal
from partywall.store.key_files import RECEIPT_KEY_FILE, KeyInFile
from partywall.store.key_store import KeyStore
from partywall.store.ledger import Ledger
from partywall.store.model_store import ModelStore
from partywall.store.notice_store import NoticeStore
from partywall.store.retries import Retries
from partywall.store.tenant_store import TenantStore
from partywall.store.usage import DailyUsage


class Store:
    def __init__(self, database: Database, folder: Path) -> None:
        self.folder = folder
        self.receipt_key = KeyInFile(folder, RECEIPT_KEY_FILE)
        self.ledger = Ledger(database, folder)
        self.fleet = Fleet(database)
        self.admissions = Admissions(database)
        self.allowances = Allowances(database)
        self.usage = DailyUsage(database)
        self.retries = Retries(database)
        self._database = database
        self._act_as(Actor())

    def acting_as(self, actor: Actor) -> "Store":
        """The same store, whose changes are recorded as this actor's."""
        other = copy(self)
        other._act_as(actor)
        return other

    def _act_as(self, actor: Actor) -> None:
        self.log = ChangeLog(self._database, self.ledger, actor)
        self.tenants = TenantStore(self.log)
        self.keys = KeyStore(self.log)
        self.credentials = CredentialStore(self.log)
        self.models = ModelStore(self.log)
        self.notices = NoticeStore(self.log)

    def new_journal(self) -> Journal:
        """For a gateway that is starting. It first finishes what earlier ones left."""
        journal = Journal(self._database, self.ledger, self.folder)
        journal.commit_all_set_aside()
        return journal


@contextmanager
def open_store(folder: Path, url: str | None = None, *, create: bool = True) -> Iterator[Store]:
    with closing(Database(folder, url, create=create)) as database:
        yield Store(database, folder)
