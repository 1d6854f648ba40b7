"""DailyUsage owns the requests and tokens of each UTC day, tenant and model."""

import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Any, NamedTuple

import sqlalchemy as sa

from partywall.store import schema
from partywall.store.database import ROWS_PER_READ, Database

_usage = schema.usage
COLUMNS = [column.name for column in _usage.columns]


class UsageKey(NamedTuple):
    day: str
    tenant: str
    model: str
    tenant_id: str


Charges = Mapping[UsageKey, Counter[str]]

_COUNTS = [name for name in COLUMNS if name not in UsageKey._fields]
# Both databases take this.
_ADD = (
    f"INSERT INTO usage ({', '.join(COLUMNS)}) VALUES ({', '.join(f':{n}' for n in COLUMNS)}) "
    f"ON CONFLICT ({', '.join(UsageKey._fields)}) DO UPDATE SET "
    + ", ".join(f"{name} = usage.{name} + excluded.{name}" for name in _COUNTS)
)


class DailyUsage:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add_within(self, connection: sa.Connection, charges: Charges) -> None:
        if charges:
            connection.execute(sa.text(_ADD), _rows_of(charges))

    def add_bare(self, connection: sqlite3.Connection, charges: Charges) -> None:
        if charges:
            connection.executemany(_ADD, _rows_of(charges))

    def rows(
        self, tenant: str | None, model: str | None, first: date | None, last: date | None
    ) -> Iterator[dict[str, Any]]:
        """A name means its present holder, or else all its past ones. An id is exact."""
        days = _usage.c.day.between(str(first or date.min), str(last or date.max))
        query = sa.select(_usage).where(days).order_by(*UsageKey._fields)
        if model is not None:
            query = query.where(_usage.c.model == model)
        with self._database.reading() as connection:
            if tenant is not None:
                named = sa.select(schema.tenants.c.id).where(schema.tenants.c.name == tenant)
                holder = connection.scalar(named)
                past = (_usage.c.tenant == tenant) | (_usage.c.tenant_id == tenant)
                query = query.where(_usage.c.tenant_id == holder if holder else past)
            for row in connection.execute(query.execution_options(yield_per=ROWS_PER_READ)):
                yield dict(row._mapping)


def _rows_of(charges: Charges) -> list[dict[str, Any]]:
    return [key._asdict() | {n: counts[n] for n in _COUNTS} for key, counts in charges.items()]
