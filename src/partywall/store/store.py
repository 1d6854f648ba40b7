"""The store's parts, over one database."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from partywall.store.database import Database
from partywall.store.fleet import Fleet
from partywall.store.tenants import Tenants


class Store:
    def __init__(self, database: Database) -> None:
        self.tenants = Tenants(database)
        self.fleet = Fleet(database)


@contextmanager
def open_store(folder: Path, url: str | None = None) -> Iterator[Store]:
    with closing(Database(folder, url)) as database:
        yield Store(database)
