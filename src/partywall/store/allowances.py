"""What each tenant has left of its quotas, as one count for all gateways.

A rate is a bucket that holds one minute's worth and drains evenly. Requests that run are counted
by gateway, so those of a gateway that dies stop counting when it does.

A tenant's own row is the lock on its counts. It is taken first, as removing the tenant takes it,
and several are taken in the order of their names. So nothing here can deadlock.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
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
# Keys may still be added for it.
_LOCK = (
    sa.select(_tenants.c.name)
    .where(_tenants.c.name == sa.bindparam("name"), _tenants.c.id == sa.bindparam("id"))
    .with_for_update(key_share=True)
)
_USED = sa.select(_allowances).where(_allowances.c.tenant == sa.bindparam("tenant"))
_NONE_RUNNING = sa.delete(_running).where(
    _running.c.tenant == sa.bindparam("tenant"), _running.c.gateway == sa.bindparam("gateway")
)


class Shortfall(NamedTuple):
    quota: Literal["requests_per_minute", "tokens_per_minute", "concurrency"]
    seconds: float  # until there is room; 0 if that cannot be known


class Grant(NamedTuple):
    """The answer to one request, and what its tenant had then used of each rate."""

    shortfall: Shortfall | None  # None: it is counted, and may run
    requests: float = 0
    tokens: float = 0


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
        self._set_used = database.replacing(_allowances)
        self._set_running = database.replacing(_running)

    def new_writer(self) -> BatchWriter:
        return BatchWriter(self._database)

    def take(
        self, tenant: Tenant, gateway: str, running: int, requests: Sequence[int]
    ) -> list[Grant]:
        """Counts each beside the `running` of this gateway, or else says why not.

        A request is given as the tokens to reserve for it.
        """
        with self._database.counting() as connection:
            if (used := self._lock(connection, tenant)) is None:
                return [Grant(None)] * len(requests)
            room = math.inf
            if tenant.concurrency:
                room = tenant.concurrency - _elsewhere(connection, tenant, gateway, used.time)
            grants = []
            for tokens in requests:
                shortfall = _shortfall(tenant, used, tokens, has_room=running < room)
                if shortfall is None:
                    used.requests += 1
                    used.tokens += tokens
                    running += 1
                grants.append(Grant(shortfall, used.requests, used.tokens))
            if any(grant.shortfall is None for grant in grants):
                self._write(connection, tenant, used, gateway, running)
        return grants

    def correct(
        self, gateway: str, corrections: Iterable[Correction], writer: BatchWriter, number: int
    ) -> None:
        """After an error, try the same batch again."""
        with self._database.counting() as connection:
            is_new = writer.is_new(connection, number)
            for tenant, running, more_tokens in sorted(corrections, key=lambda c: c.tenant.name):
                if used := self._lock(connection, tenant):
                    used.tokens = max(0, used.tokens + more_tokens * is_new)
                    self._write(connection, tenant, used, gateway, running)

    def running_on(self, gateway: str) -> dict[str, int]:
        """By a tenant's id, where there are any."""
        counts = sa.select(_tenants.c.id, _running.c.requests).join_from(_tenants, _running)
        own = counts.where(_running.c.gateway == gateway)
        with self._database.reading() as connection:
            return {row.id: row.requests for row in connection.execute(own)}

    def forget(self, gateway: str) -> None:
        """What an earlier run under this name left."""
        with self._database.counting() as connection:
            connection.execute(sa.delete(_running).where(_running.c.gateway == gateway))

    def _lock(self, connection: sa.Connection, tenant: Tenant) -> _Used | None:
        """None once it has been removed, even if another has taken its name."""
        if connection.scalar(_LOCK, {"name": tenant.name, "id": tenant.id}) is None:
            return None
        now = self._database.now(connection)
        if (row := connection.execute(_USED, {"tenant": tenant.name}).first()) is None:
            return _Used(0, 0, now)
        minutes = max(0, now - row.time) / 60
        requests = _drained(row.requests, tenant.requests_per_minute, minutes)
        return _Used(requests, _drained(row.tokens, tenant.tokens_per_minute, minutes), now)

    def _write(
        self, connection: sa.Connection, tenant: Tenant, used: _Used, gateway: str, running: int
    ) -> None:
        connection.execute(self._set_used, {"tenant": tenant.name, **asdict(used)})
        place = {"tenant": tenant.name, "gateway": gateway}
        if running:
            connection.execute(self._set_running, {**place, "requests": running})
        else:
            connection.execute(_NONE_RUNNING, place)


def _drained(used: float, limit: int | None, minutes: float) -> float:
    return max(0, used - limit * minutes) if limit else 0


def _shortfall(tenant: Tenant, used: _Used, tokens: int, *, has_room: bool) -> Shortfall | None:
    shortfalls = [
        Shortfall(quota, excess * 60 / limit)
        for quota, limit, excess in _excesses(tenant, used, tokens)
        if excess > 0
    ]
    crowded = None if has_room else Shortfall("concurrency", 0)
    return max(shortfalls, key=lambda shortfall: shortfall.seconds, default=crowded)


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
