"""DailyUsage owns the requests and tokens of each UTC day, tenant and model.

A charge that is still in the inbox is committed, so it counts from then on.
"""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from typing import Any, NamedTuple

import sqlalchemy as sa

from partywall.store import inbox, schema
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

    def rows(
        self, tenant: str | None, model: str | None, first: date | None, last: date | None
    ) -> Iterator[dict[str, Any]]:
        """A name means its present holder, or else all its past ones. An id is exact."""
        days = (str(first or date.min), str(last or date.max))
        query = sa.select(_usage).where(_usage.c.day.between(*days)).order_by(*UsageKey._fields)
        if model is not None:
            query = query.where(_usage.c.model == model)
        with self._database.reading() as connection:
            holder = None
            if tenant is not None:
                named = sa.select(schema.tenants.c.id).where(schema.tenants.c.name == tenant)
                holder = connection.scalar(named)
                past = (_usage.c.tenant == tenant) | (_usage.c.tenant_id == tenant)
                query = query.where(_usage.c.tenant_id == holder if holder else past)

            def is_wanted(key: UsageKey) -> bool:
                names = (None, key.tenant, key.tenant_id)
                is_theirs = key.tenant_id == holder if holder else tenant in names
                return is_theirs and model in (None, key.model) and days[0] <= key.day <= days[1]

            waiting = charges_in(inbox.waiting(connection))
            for row in connection.execute(query.execution_options(yield_per=ROWS_PER_READ)):
                values = dict(row._mapping)
                if more := waiting.pop(
                    UsageKey(row.day, row.tenant, row.model, row.tenant_id), None
                ):
                    values |= {name: values[name] + more[name] for name in _COUNTS}
                yield values
            new = {key: waiting[key] for key in sorted(waiting) if is_wanted(key)}
            yield from ({name: row[name] for name in COLUMNS} for row in _rows_of(new))


def add_charges(connection: sa.Connection, charges: Charges) -> None:
    if charges:
        connection.execute(sa.text(_ADD), _rows_of(charges))


def add_charges_bare(connection: sqlite3.Connection, charges: Charges) -> None:
    if charges:
        connection.executemany(_ADD, _rows_of(charges))


def charges_in(arrivals: Iterable[inbox.WaitingBatch]) -> dict[UsageKey, Counter[str]]:
    charges: defaultdict[UsageKey, Counter[str]] = defaultdict(Counter)
    for _, batch, _ in arrivals:
        for key, counts in batch.charges if batch else ():
            charges[UsageKey(*key)].update(counts)
    return charges


def _rows_of(charges: Charges) -> list[dict[str, Any]]:
    return [key._asdict() | {n: counts[n] for n in _COUNTS} for key, counts in charges.items()]
