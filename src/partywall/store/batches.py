"""A writer's numbered batches, each of which takes effect once, however often it is tried.

A commit whose acknowledgement is lost looks like one that failed. So a writer tries the same batch
again, under the same number, before it begins the next.
"""

import secrets

import sqlalchemy as sa

from partywall.store import schema
from partywall.store.database import Database

_batches = schema.batches


class BatchWriter:
    def __init__(self, database: Database, name: str | None = None) -> None:
        self.name = name or secrets.token_hex(12)
        insert = database.upsert(_batches)
        self._claim = insert.on_conflict_do_update(
            index_elements=["writer"],
            set_={"number": insert.excluded.number},
            where=_batches.c.number < insert.excluded.number,
        ).returning(_batches.c.number)

    def is_new(self, connection: sa.Connection, number: int) -> bool:
        """If so, this transaction must write that batch."""
        claim = {"writer": self.name, "number": number}
        return connection.execute(self._claim, claim).first() is not None
