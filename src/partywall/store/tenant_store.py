"""TenantStore owns tenants, and gives gateways their snapshot of every setting.

Each change is one transaction with its ledger entry, and raises the revision that gateways watch.
"""

import logging
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import sqlalchemy as sa

from partywall.errors import ConflictError, SetupError
from partywall.isolation.layout import PAGE_TOKENS, pages_for
from partywall.store import schema
from partywall.store.changes import ChangeLog, from_and_to
from partywall.store.credential_store import Credential, CredentialStore, credentials_in
from partywall.store.identities import Names, names_in, no_such_tenant
from partywall.store.key_store import Key, KeyStore, NewKey, keys_in
from partywall.store.model_store import Incident, ModelSettings, open_incidents_in, quarantine_again

CacheMode = Literal["tenant", "user", "off"]

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_tenants = schema.tenants
_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    created: int
    cache_secret: bytes = field(repr=False)
    cache_reserve: int = 0  # tokens
    models: list[str] | None = None  # None: all
    contact: str | None = None
    cache: CacheMode = "tenant"
    # None: no limit.
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None
    id: str = ""  # its records are under this, since a name can be used again, or erased
    monthly_budget: str | None = None
    suspended: bool = False

    @property
    def has_quota(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.concurrency)

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


@dataclass(frozen=True, slots=True)
class Snapshot:
    revision: int
    tenants: Mapping[str, Tenant]
    # By their digests, those that have not been revoked.
    keys: Mapping[bytes, Key] = field(repr=False)
    credentials: Mapping[bytes, Credential] = field(default_factory=dict, repr=False)
    models: Mapping[str, ModelSettings] = field(default_factory=dict)
    open_incidents: Sequence[Incident] = ()
    revoked: frozenset[str] = frozenset()  # the ids of keys and credentials
    signed_out: frozenset[str] = frozenset()  # the ids of sessions


class TenantStore:
    def __init__(self, log: ChangeLog) -> None:
        self._database = log.database
        self._log = log
        self._keys = KeyStore(log)

    def add(self, name: str, **settings: Any) -> NewKey:
        """The settings are named as Tenant's fields."""
        with self._database.changing() as connection:
            return self._add(connection, name, settings)

    def add_if_first(self, name: str) -> NewKey | None:
        """Only in a database in which nothing has ever been set."""
        with self._database.writing() as connection:
            first = sa.update(schema.revision).where(schema.revision.c.number == 0).values(number=1)
            return self._add(connection, name, {}) if connection.execute(first).rowcount else None

    def change(self, name: str, **settings: Any) -> None:
        with self._database.changing() as connection:
            tenant = _tenant_named(connection, name)
            _check_reserve(connection, name, settings.get("cache_reserve", 0))
            changes = from_and_to(asdict(tenant), settings)
            if "cache" in changes:  # what was cached under another mode must go
                connection.execute(_update(name).values(cache_secret=secrets.token_bytes(32)))
            connection.execute(_update(name).values(**settings))
            self._log.record_for(connection, tenant.id, "tenant set", changes, changed=[*settings])

    def purge(self, name: str) -> None:
        """A new secret puts everything that was cached out of reach, and servers then wipe it."""
        with self._database.changing() as connection:
            tenant = _tenant_named(connection, name)
            connection.execute(_update(name).values(cache_secret=secrets.token_bytes(32)))
            self._log.record_for(connection, tenant.id, "tenant purge", {})

    def remove(self, name: str) -> None:
        with self._database.changing() as connection:
            tenant = _tenant_named(connection, name)
            connection.execute(sa.delete(_tenants).where(_tenants.c.name == name))
            self._log.record_for(connection, tenant.id, "tenant remove", {})

    def named(self, name: str, *, or_by_id: bool = False) -> Tenant:
        with self._database.reading() as connection:
            if or_by_id and name.isprintable():
                holder = sa.select(_tenants.c.name).where(_tenants.c.id == name)
                name = connection.scalar(holder) or name
            return _tenant_named(connection, name)

    def search(self, text: str) -> list[str]:
        """The names, in order, of those with this in their name, contact or id, in any case."""
        query = sa.select(_tenants.c.name, _tenants.c.contact, _tenants.c.id)
        with self._database.reading() as connection:
            rows = connection.execute(query).all()
        # Here, since the two databases differ in how they fold case and sort.
        text = text.strip().casefold()
        return sorted(row.name for row in rows if text in "\n".join(filter(None, row)).casefold())

    def with_their_keys(self, names: Sequence[str]) -> tuple[list[Tenant], list[Key]]:
        with self._database.reading() as connection:
            rows = connection.execute(sa.select(_tenants).where(_tenants.c.name.in_(names)))
            tenants = sorted((Tenant(*row) for row in rows), key=lambda tenant: tenant.name)
            return tenants, keys_in(connection, schema.keys.c.tenant.in_(names))

    def names(self) -> Names:
        with self._database.reading() as connection:
            return names_in(connection)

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
        live = [one.id for one in latest.keys.values()]
        revived = known.revoked.intersection(live + [c.id for c in latest.credentials.values()])
        epochs = {name: model.epoch for name, model in latest.models.items()}
        lifted = [
            model for name, model in known.models.items() if model.epoch > epochs.get(name, 0)
        ]
        if not (revived or lifted):
            return latest
        with self._database.changing() as connection:
            self._keys.revoke_within(connection, schema.keys.c.id.in_(revived))
            credentials = CredentialStore(self._log)
            credentials.revoke_within(connection, schema.credentials.c.id.in_(revived))
            for model in lifted:
                entries = quarantine_again(connection, model, known.open_incidents)
                self._log.ledger.append_within(connection, entries)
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

    def _add(self, connection: sa.Connection, name: str, settings: Mapping[str, Any]) -> NewKey:
        if not _NAME.fullmatch(name):
            raise SetupError(
                f"{name[:80]!r} cannot be a tenant's name: use up to 64 ASCII letters, digits, "
                "dots, dashes and underscores, and start with a letter or digit"
            )
        if connection.scalar(sa.select(_tenants.c.id).where(_tenants.c.name == name)):
            cure = f"`partywall key add {name}` gives it a new key"
            raise ConflictError(f"the tenant {name} exists; {cure}")
        _check_reserve(connection, name, settings.get("cache_reserve", 0))
        identity = f"ten:{secrets.token_hex(6)}"  # no name has a colon
        tenant = Tenant(name, int(time.time()), secrets.token_bytes(32), id=identity)
        connection.execute(_tenants.insert(), asdict(replace(tenant, **settings)))
        connection.execute(schema.identities.insert().values(id=identity, name=name))
        new = self._keys.add_within(connection, name, None, {})
        changes = from_and_to({}, {"name": name, **settings})
        self._log.record_for(connection, identity, "tenant add", changes, key_id=new.key.id)
        return new


def _revision(connection: sa.Connection) -> int:
    return int(connection.execute(sa.select(schema.revision.c.number)).scalar_one())


def _snapshot(connection: sa.Connection) -> Snapshot:
    tenants = connection.execute(sa.select(_tenants).order_by(_tenants.c.name))
    by_name = {row.name: Tenant(*row) for row in tenants}
    keys = keys_in(connection, sa.true())
    credentials = credentials_in(connection, sa.true())
    models = connection.execute(schema.models.select()).all()
    revoked = [one.id for one in keys if one.revoked] + [c.id for c in credentials if c.revoked]
    return Snapshot(
        revision=_revision(connection),
        tenants=by_name,
        keys={key.digest: key for key in keys if not key.revoked},
        credentials={one.digest: one for one in credentials if not one.revoked},
        models={row.name: ModelSettings(**row._mapping) for row in models},
        open_incidents=open_incidents_in(connection),
        revoked=frozenset(revoked),
        signed_out=frozenset(connection.scalars(sa.select(schema.sign_outs.c.session))),
    )


def _update(name: str) -> sa.Update:
    return sa.update(_tenants).where(_tenants.c.name == name)


def _tenant_named(connection: sa.Connection, name: str) -> Tenant:
    named = _tenants.c.name == name if _NAME.fullmatch(name) else sa.false()
    if (row := connection.execute(sa.select(_tenants).where(named)).first()) is None:
        raise no_such_tenant(name)
    return Tenant(*row)


def _check_reserve(connection: sa.Connection, name: str, tokens: int) -> None:
    pools = sa.select(schema.pools).order_by(schema.pools.c.reservable_pages)
    if not tokens or (smallest := connection.execute(pools).first()) is None:
        return
    reserves = sa.select(_tenants.c.cache_reserve).where(_tenants.c.name != name)
    left = smallest.reservable_pages - sum(map(pages_for, connection.scalars(reserves)))
    if pages_for(tokens) > left:
        raise ConflictError(
            f"a reserve of {tokens} tokens does not fit: beside one full context, the shared "
            f"prompts and other reserves, the cache of {smallest.model} has "
            f"{max(0, left) * PAGE_TOKENS} left; serve it with more --cache-mb or less --context"
        )
