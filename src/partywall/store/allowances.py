"""What each tenant has left of its quotas, as one count for all gateways.

A rate is a bucket that holds one minute's worth and drains evenly. Requests that run are counted
by gateway, so those of a gateway that dies stop counting when it does.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

import sqlalchemy as sa

from partywall.store import schema
from partywall.store.batches import BatchWriter
from partywall.store.database import Database
from partywall.store.fleet import is_live
from partywall.store.tenant_store import Tenant

_allowances = schema.allowances
_running = schema.running
_tenants = schema.tenants


class Shortfall(NamedTuple):
    quota: Literal["requests_per_minute", "tokens_per_minute", "concurrency"]
    seconds: float  # until there is room; 0 if that cannot be known


class Correction(NamedTuple):
    tenant: Tenant
    running: int  # on this gateway, now
    more_tokens: int  # than were reserved


@dataclass
class _Used:
    requests: float
    tokens: float
    time: float


class Allowances:
    def __init__(self, database: Database) -> None:
        self._database = database

    def new_writer(self) -> BatchWriter:
        return BatchWriter(self._database)

    def take(self, tenant: Tenant, gateway: str, running: int, tokens: int) -> Shortfall | None:
        """Counts one more request beside the `running` of this gateway, or else says why not."""
        with self._database.writing() as connection, self._changing(connection, tenant) as used:
            shortfalls = [
                Shortfall(quota, excess * 60 / limit)
                for quota, limit, excess in _excesses(tenant, used, tokens)
                if excess > 0
            ]
            if shortfalls:
                return max(shortfalls, key=lambda shortfall: shortfall.seconds)
            limit = tenant.concurrency
            if limit and running + _elsewhere(connection, tenant, gateway, used.time) >= limit:
                return Shortfall("concurrency", 0)
            used.requests = used.requests + 1
            used.tokens = used.tokens + tokens
            _set_running(connection, tenant, gateway, running + 1)
        return None

    def correct(
        self, gateway: str, corrections: Iterable[Correction], writer: BatchWriter, number: int
    ) -> None:
        """After an error, try the same batch again."""
        with self._database.writing() as connection:
            is_new = writer.is_new(connection, number)
            for tenant, running, more_tokens in corrections:
                with self._changing(connection, tenant) as used:
                    used.tokens = max(0, used.tokens + more_tokens * is_new)
                    _set_running(connection, tenant, gateway, running)

    def forget(self, gateway: str) -> None:
        """What an earlier run under this name left."""
        with self._database.writing() as connection:
            connection.execute(sa.delete(_running).where(_running.c.gateway == gateway))

    @contextmanager
    def _changing(self, connection: sa.Connection, tenant: Tenant) -> Iterator[_Used]:
        now = self._database.now(connection)
        own = _allowances.c.tenant == _name_of(tenant)
        row = connection.execute(sa.delete(_allowances).where(own).returning(_allowances)).first()
        used = _Used(0, 0, now)
        if row is not None:
            minutes = max(0, now - row.time) / 60
            used.requests = _drained(row.requests, tenant.requests_per_minute, minutes)
            used.tokens = _drained(row.tokens, tenant.tokens_per_minute, minutes)
        yield used
        _insert_unless_removed(connection, _allowances, tenant, asdict(used))


def _drained(used: float, limit: int | None, minutes: float) -> float:
    return max(0, used - limit * minutes) if limit else 0


def _excesses(
    tenant: Tenant, used: _Used, tokens: int
) -> Iterator[tuple[Literal["requests_per_minute", "tokens_per_minute"], int, float]]:
    if limit := tenant.requests_per_minute:
        yield "requests_per_minute", limit, used.requests + 1 - limit
    if limit := tenant.tokens_per_minute:
        # A prompt larger than the whole quota waits for all of it, and then leaves a debt.
        yield "tokens_per_minute", limit, used.tokens + min(max(1, tokens), limit) - limit


def _elsewhere(connection: sa.Connection, tenant: Tenant, gateway: str, now: float) -> int:
    others = sa.select(schema.gateways.c.name).where(
        is_live(now), schema.gateways.c.name != gateway
    )
    theirs = (_running.c.tenant == tenant.name) & _running.c.gateway.in_(others)
    return int(connection.scalar(sa.select(sa.func.sum(_running.c.requests)).where(theirs)) or 0)


def _set_running(connection: sa.Connection, tenant: Tenant, gateway: str, requests: int) -> None:
    own = (_running.c.tenant == _name_of(tenant)) & (_running.c.gateway == gateway)
    connection.execute(sa.delete(_running).where(own))
    if requests:
        _insert_unless_removed(
            connection, _running, tenant, {"gateway": gateway, "requests": requests}
        )


def _is(tenant: Tenant) -> sa.ColumnElement[bool]:
    return (_tenants.c.name == tenant.name) & (_tenants.c.id == tenant.id)


def _name_of(tenant: Tenant) -> sa.ScalarSelect[str]:
    """Null once it has been removed, even if another has taken its name."""
    return sa.select(_tenants.c.name).where(_is(tenant)).scalar_subquery()


def _insert_unless_removed(
    connection: sa.Connection, table: sa.Table, tenant: Tenant, values: dict[str, object]
) -> None:
    """A tenant may be removed while its requests run."""
    row = sa.select(_tenants.c.name, *map(sa.literal, values.values())).where(_is(tenant))
    connection.execute(table.insert().from_select(["tenant", *values], row))
