"""DailyUsage owns the requests and tokens of each UTC day, tenant and model. They only grow."""

from collections import Counter
from collections.abc import Mapping
from datetime import date
from typing import Any, NamedTuple

import sqlalchemy as sa

from partywall.store import schema
from partywall.store.database import Database

_usage = schema.usage
COLUMNS = [column.name for column in _usage.columns]


class UsageKey(NamedTuple):
    day: str
    tenant: str
    model: str


class DailyUsage:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, totals: Mapping[UsageKey, Counter[str]]) -> None:
        counted = COLUMNS[len(UsageKey._fields) :]
        rows = [key._asdict() | {n: counts[n] for n in counted} for key, counts in totals.items()]
        insert = self._database.upsert(_usage)
        sums = {name: _usage.c[name] + insert.excluded[name] for name in counted}
        with self._database.writing() as connection:
            connection.execute(
                insert.on_conflict_do_update(index_elements=UsageKey._fields, set_=sums), rows
            )

    def rows(
        self, tenant: str | None, model: str | None, first: date | None, last: date | None
    ) -> list[dict[str, Any]]:
        days = _usage.c.day.between(str(first or date.min), str(last or date.max))
        query = sa.select(_usage).where(days).order_by(*UsageKey._fields)
        for column, wanted in ((_usage.c.tenant, tenant), (_usage.c.model, model)):
            query = query if wanted is None else query.where(column == wanted)
        with self._database.reading() as connection:
            return [dict(row._mapping) for row in connection.execute(query)]
