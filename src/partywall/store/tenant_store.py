"""TenantStore owns tenants and their keys, of which only hashes are kept.

Each change is one transaction with its ledger entry, and raises the revision that gateways watch.
"""

import hashlib
import logging
import re
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import sqlalchemy as sa

from partywall.errors import SetupError
from partywall.isolation.memory import PAGE_TOKENS, pages_for
from partywall.store import schema
from partywall.store.database import Database
from partywall.store.ledger import Entry, Ledger
from partywall.store.model_store import Incident, ModelSettings, open_incidents_in, quarantine_again

CacheMode = Literal["tenant", "user", "off"]

KEY_PREFIX = "pw_"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_tenants = schema.tenants
_keys = schema.keys
_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    created: int
    cache_secret: bytes = field(repr=False)
    cache_reserve: int  # tokens
    models: list[str] | None  # None: all
    contact: str | None
    cache: CacheMode = "tenant"
    # None: no limit.
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None
    id: str = ""  # its records are under this, since a name can be used again

    @property
    def has_quota(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.concurrency)

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


@dataclass(frozen=True, slots=True)
class Key:
    id: str
    tenant: str
    created: int
    revoked: int | None


@dataclass(frozen=True, slots=True)
class NewKey:
    id: str
    tenant: str
    secret: str = field(repr=False)


@dataclass(frozen=True, slots=True)
class Snapshot:
    revision: int
    tenants: Mapping[str, Tenant]
    tenant_by_digest: Mapping[bytes, Tenant] = field(repr=False)
    models: Mapping[str, ModelSettings] = field(default_factory=dict)
    open_incidents: Sequence[Incident] = ()
    revoked: frozenset[bytes] = field(default=frozenset(), repr=False)  # keys' digests


def digest_of(key: str) -> bytes:
    # A key is 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(key.encode(errors="replace")).digest()


class TenantStore:
    def __init__(self, database: Database, ledger: Ledger) -> None:
        self._database = database
        self._ledger = ledger

    def add(self, name: str, **settings: Any) -> NewKey:
        """The settings are named as Tenant's fields."""
        with self._changing("tenant add", name) as connection:
            return _add_tenant(connection, name, settings)

    def add_if_first(self, name: str) -> NewKey | None:
        """Only in a database that has never had a tenant."""
        with self._database.writing() as connection:
            first = sa.update(schema.revision).where(schema.revision.c.number == 0).values(number=1)
            if not connection.execute(first).rowcount:
                return None
            self._record(connection, "tenant add", name)
            return _add_tenant(connection, name, {})

    def change(self, name: str, **settings: Any) -> None:
        with self._changing("tenant set", name, changed=list(settings)) as connection:
            _check_reserve(connection, name, settings.get("cache_reserve", 0))
            if mode := settings.get("cache"):  # what was cached under another mode must go
                changed = _update(name).where(_tenants.c.cache != mode)
                connection.execute(changed.values(cache_secret=secrets.token_bytes(32)))
            connection.execute(_update(name).values(**settings))

    def purge(self, name: str) -> None:
        """A new secret puts everything that was cached out of reach, and servers then wipe it."""
        with self._changing("tenant purge", name) as connection:
            connection.execute(_update(name).values(cache_secret=secrets.token_bytes(32)))

    def remove(self, name: str) -> None:
        with self._changing("tenant remove", name) as connection:
            connection.execute(sa.delete(_tenants).where(_tenants.c.name == name))

    def add_key(self, tenant: str) -> NewKey:
        with self._changing("key add", tenant) as connection:
            return _add_key(connection, tenant)

    def revoke_key(self, id_or_key: str) -> Key:
        whole = id_or_key.startswith(KEY_PREFIX)
        match = _keys.c.digest == digest_of(id_or_key) if whole else _keys.c.id == id_or_key
        with self._changing("key revoke", None) as connection:
            for key in self._revoke(connection, match):
                return key
            # The argument may be a key with a typo in it, so it is not repeated.
            raise SetupError("there is no such key; `partywall key list` shows their ids")

    def keys(self, tenant: str | None = None) -> list[Key]:
        with self._database.reading() as connection:
            if tenant is None:
                return _select_keys(connection, sa.true())
            _require_tenant(connection, tenant)
            return _select_keys(connection, _keys.c.tenant == tenant)

    def require(self, name: str) -> None:
        with self._database.reading() as connection:
            _require_tenant(connection, name)

    def snapshot(self) -> Snapshot:
        with self._database.reading() as connection:
            return _snapshot(connection)

    def snapshot_after(self, known: Snapshot) -> Snapshot | None:
        """For a gateway: the latest, or None if that is the one it knows.

        A store can go back in time, as in a failover to an asynchronous standby. Revocations and
        quarantines that the gateway has seen are then made again.
        """
        with self._database.reading_the_latest() as connection:
            if _revision(connection) == known.revision:
                return None
            latest = _snapshot(connection)
        revived = known.revoked & latest.tenant_by_digest.keys()
        epochs = {name: model.epoch for name, model in latest.models.items()}
        lifted = [
            model for name, model in known.models.items() if model.epoch > epochs.get(name, 0)
        ]
        if not (revived or lifted):
            return latest
        with self._database.changing() as connection:
            self._revoke(connection, _keys.c.digest.in_(revived) & _keys.c.revoked.is_(None))
            for model in lifted:
                entries = quarantine_again(connection, model, known.open_incidents)
                self._ledger.append_within(connection, entries)
            latest = _snapshot(connection)
        _log.error("the store has gone back in time: revocations and quarantines are made again")
        return latest

    def record_pools(self, reservable_pages: Mapping[str, int]) -> None:
        with self._database.writing("pools") as connection:
            connection.execute(sa.delete(schema.pools))
            for model, pages in reservable_pages.items():
                connection.execute(
                    schema.pools.insert().values(model=model, reservable_pages=pages)
                )

    @contextmanager
    def _changing(self, action: str, tenant: str | None, **details: Any) -> Iterator[sa.Connection]:
        with self._database.changing() as connection:
            if tenant is not None and action != "tenant add":
                _require_tenant(connection, tenant)
            yield connection
            if tenant is not None:
                self._record(connection, action, tenant, **details)

    def _revoke(self, connection: sa.Connection, match: sa.ColumnElement[bool]) -> list[Key]:
        keys = _select_keys(connection, match)
        live = sa.update(_keys).where(match, _keys.c.revoked.is_(None))
        connection.execute(live.values(revoked=(now := int(time.time()))))
        for key in keys:
            self._record(connection, "key revoke", key.tenant, key_id=key.id)
        return [replace(key, revoked=key.revoked or now) for key in keys]

    def _record(self, connection: sa.Connection, action: str, tenant: str, **details: Any) -> None:
        entry = Entry("admin", {"action": action, "tenant": tenant, **details})
        self._ledger.append_within(connection, [entry])


def _revision(connection: sa.Connection) -> int:
    return int(connection.execute(sa.select(schema.revision.c.number)).scalar_one())


def _snapshot(connection: sa.Connection) -> Snapshot:
    rows = connection.execute(sa.select(_tenants).order_by(_tenants.c.name))
    tenants = {row.name: Tenant(**row._mapping) for row in rows}
    live = sa.select(_keys.c.digest, _keys.c.tenant).where(_keys.c.revoked.is_(None))
    by_digest = {digest: tenants[name] for digest, name in connection.execute(live)}
    rows = connection.execute(schema.models.select())
    models = {row.name: ModelSettings(**row._mapping) for row in rows}
    incidents = open_incidents_in(connection)
    revoked = connection.scalars(sa.select(_keys.c.digest).where(_keys.c.revoked.is_not(None)))
    return Snapshot(
        _revision(connection), tenants, by_digest, models, incidents, frozenset(revoked)
    )


def _update(name: str) -> sa.Update:
    return sa.update(_tenants).where(_tenants.c.name == name)


def _exists(connection: sa.Connection, name: str) -> bool:
    named = sa.select(_tenants.c.name).where(_tenants.c.name == name)
    return bool(_NAME.fullmatch(name) and connection.scalar(named))


def _require_tenant(connection: sa.Connection, name: str) -> None:
    if not _exists(connection, name):
        raise SetupError(f"there is no tenant {name!r}; `partywall tenant list` shows them")


def _add_tenant(connection: sa.Connection, name: str, settings: Mapping[str, Any]) -> NewKey:
    if not _NAME.fullmatch(name):
        raise SetupError(
            f"{name!r} cannot be a tenant's name: use up to 64 ASCII letters, digits, dots, dashes "
            "and underscores, and start with a letter or digit"
        )
    if _exists(connection, name):
        raise SetupError(f"the tenant {name} exists; `partywall key add {name}` gives it a new key")
    _check_reserve(connection, name, settings.get("cache_reserve", 0))
    connection.execute(
        _tenants.insert().values(
            id=f"ten:{secrets.token_hex(6)}",  # no name has a colon
            name=name,
            created=int(time.time()),
            cache_secret=secrets.token_bytes(32),
            **{"cache_reserve": 0, **settings},
        )
    )
    return _add_key(connection, name)


def _add_key(connection: sa.Connection, tenant: str) -> NewKey:
    key = NewKey(f"key_{secrets.token_hex(6)}", tenant, KEY_PREFIX + secrets.token_hex(24))
    connection.execute(
        _keys.insert().values(
            id=key.id, tenant=tenant, digest=digest_of(key.secret), created=int(time.time())
        )
    )
    return key


def _select_keys(connection: sa.Connection, match: sa.ColumnElement[bool]) -> list[Key]:
    query = sa.select(_keys.c.id, _keys.c.tenant, _keys.c.created, _keys.c.revoked).where(match)
    return [Key(*row) for row in connection.execute(query.order_by("tenant", "created", "id"))]


def _check_reserve(connection: sa.Connection, name: str, tokens: int) -> None:
    pools = sa.select(schema.pools).order_by(schema.pools.c.reservable_pages)
    if not tokens or (smallest := connection.execute(pools).first()) is None:
        return
    reserves = sa.select(_tenants.c.cache_reserve).where(_tenants.c.name != name)
    left = smallest.reservable_pages - sum(map(pages_for, connection.scalars(reserves)))
    if pages_for(tokens) > left:
        raise SetupError(
            f"a reserve of {tokens} tokens does not fit: beside one full context, the shared "
            f"prompts and other reserves, the cache of {smallest.model} has "
            f"{max(0, left) * PAGE_TOKENS} left; serve it with more --cache-mb or less --context"
        )
