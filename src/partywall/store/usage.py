"""DailyUsage owns the requests and tokens of each UTC day, tenant, model, key and price.

A cost is never stored: it is worked out from the tokens and the price that they had, and so is
exact. A charge that is still in the inbox is committed, so it counts from then on.
"""

import heapq
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import date
from itertools import groupby
from typing import Any, NamedTuple, Self

import sqlalchemy as sa

from partywall.money import FREE, Amount, Price
from partywall.store import inbox, schema
from partywall.store.database import ROWS_PER_READ, Database
from partywall.store.identities import id_now, ids_meant_by, names_in
from partywall.times import Month

_usage = schema.usage
_COLUMNS = [column.name for column in _usage.columns]


class UsageKey(NamedTuple):
    day: str
    tenant_id: str
    model: str
    key_id: str = ""  # empty from before keys were recorded
    price: str = FREE.text()


Charges = Mapping[UsageKey, Counter[str]]

COUNTS = [name for name in _COLUMNS if name not in UsageKey._fields]
# Both databases take this.
_ADD = (
    f"INSERT INTO usage ({', '.join(_COLUMNS)}) VALUES ({', '.join(f':{n}' for n in _COLUMNS)}) "
    f"ON CONFLICT ({', '.join(UsageKey._fields)}) DO UPDATE SET "
    + ", ".join(f"{name} = usage.{name} + excluded.{name}" for name in COUNTS)
)


class UsageLine(NamedTuple):
    key: UsageKey
    tenant: str  # its name, or if that has been erased, its id
    counts: Mapping[str, int]

    @property
    def cost(self) -> Amount:
        tokens = (self.counts[name] for name in COUNTS[1:])
        return Price.from_text(self.key.price).cost(*tokens)


class _Wanted(NamedTuple):
    """Whose usage, and of which days."""

    ids: Collection[str] | None  # None: every tenant's
    first: str
    last: str

    @classmethod
    def of(
        cls, connection: sa.Connection, tenant: str | None, first: date | None, last: date | None
    ) -> Self:
        ids = None if tenant is None else ids_meant_by(connection, tenant)
        return cls(ids, str(first or date.min), str(last or date.max))

    @property
    def condition(self) -> sa.ColumnElement[bool]:
        in_time = _usage.c.day.between(self.first, self.last)
        return in_time if self.ids is None else in_time & _usage.c.tenant_id.in_(self.ids)

    def waiting(self, connection: sa.Connection) -> Charges:
        charges = charges_in(connection, inbox.waiting(connection)).items()
        theirs = (one for one in charges if self.ids is None or one[0].tenant_id in self.ids)
        return {key: counts for key, counts in theirs if self.first <= key.day <= self.last}


class DailyUsage:
    def __init__(self, database: Database) -> None:
        self._database = database

    def by_day(
        self, tenant: str | None, first: date | None, last: date | None
    ) -> Iterator[list[UsageLine]]:
        """Each day's lines, in which a key may come twice. The tenant is a name or an id."""
        with self._database.reading() as connection:
            wanted = _Wanted.of(connection, tenant, first, last)
            names = names_in(connection, wanted.ids)
            waiting = sorted(wanted.waiting(connection).items(), key=_day_of)
            query = sa.select(_usage).where(wanted.condition).order_by(_usage.c.day)
            rows = connection.execute(query.execution_options(yield_per=ROWS_PER_READ))
            stored = ((UsageKey(*row[:5]), dict(zip(COUNTS, row[5:], strict=True))) for row in rows)
            for _, day in groupby(heapq.merge(stored, waiting, key=_day_of), _day_of):
                yield [UsageLine(key, names.of(key.tenant_id), counts) for key, counts in day]

    def daily_totals(
        self, tenant: str | None, first: date | None, last: date | None
    ) -> dict[str, Counter[str]]:
        """The counts and the cost of each day that has any. The database does the adding."""
        place = (_usage.c.day, _usage.c.price)
        query = sa.select(*place, *(sa.func.sum(_usage.c[name]) for name in COUNTS))
        with self._database.reading() as connection:
            wanted = _Wanted.of(connection, tenant, first, last)
            query = query.where(wanted.condition).group_by(*place)
            charges: list[tuple[UsageKey, Mapping[str, int]]] = [
                (UsageKey(day, "", "", "", price), dict(zip(COUNTS, map(int, sums), strict=True)))
                for day, price, *sums in connection.execute(query)
            ]
            charges += wanted.waiting(connection).items()
        totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for key, counts in charges:
            totals[key.day].update(counts, cost=UsageLine(key, "", counts).cost)
        return totals

    def spent(
        self, month: Month, ids: Collection[str] | None, *, in_full: bool = True
    ) -> Counter[str]:
        """Amounts, by a tenant's id. Only `in_full` has the inbox, which is slow to read."""
        wanted = _Wanted(ids, str(month.first_day), str(month.last_day))
        place = (_usage.c.tenant_id, _usage.c.price)
        query = sa.select(*place, *(sa.func.sum(_usage.c[name]) for name in COUNTS[1:]))
        query = query.where(wanted.condition).group_by(*place)
        spent: Counter[str] = Counter()
        with self._database.reading() as connection:
            for identity, price, *tokens in connection.execute(query):
                spent[identity] += Price.from_text(price).cost(*map(int, tokens))
            for key, counts in wanted.waiting(connection).items() if in_full else ():
                spent[key.tenant_id] += UsageLine(key, "", counts).cost
        return spent


def _day_of(charge: tuple[UsageKey, object]) -> str:
    return charge[0].day


def add_charges(connection: sa.Connection, charges: Charges) -> None:
    if charges:
        connection.execute(sa.text(_ADD), _rows_of(charges))


def add_charges_bare(connection: sqlite3.Connection, charges: Charges) -> None:
    if charges:
        connection.executemany(_ADD, _rows_of(charges))


def charges_in(connection: sa.Connection, arrivals: Iterable[inbox.WaitingBatch]) -> Charges:
    return summed(connection, (one for _, batch, _ in arrivals if batch for one in batch.charges))


def summed(
    connection: sa.Connection, charges: Iterable[tuple[inbox.ChargedTo, Counter[str]]]
) -> defaultdict[UsageKey, Counter[str]]:
    totals: defaultdict[UsageKey, Counter[str]] = defaultdict(Counter)
    for parts, counts in charges:
        if len(parts) < len(UsageKey._fields):
            day, _, model, identity = parts
            parts = (day, id_now(connection, identity), model)
        totals[UsageKey(*parts)].update(counts)
    return totals


def _rows_of(charges: Charges) -> list[dict[str, Any]]:
    return [key._asdict() | {n: counts[n] for n in COUNTS} for key, counts in charges.items()]
