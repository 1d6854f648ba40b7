"""KeyStore owns tenants' keys, of which only hashes are kept."""

import hashlib
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import sqlalchemy as sa

from partywall.errors import ConflictError, NotFoundError, SetupError
from partywall.store import schema
from partywall.store.changes import ChangeLog, from_and_to
from partywall.store.database import ROWS_PER_READ
from partywall.store.identities import no_such_tenant
from partywall.times import timestamp

KEY_PREFIX = "pw_"
_HASH = re.compile("[0-9a-fA-F]{64}")
_ID = re.compile("key_[0-9a-f]{1,12}")
_keys = schema.keys
_tenants = schema.tenants
_SETTINGS = ("label", "models", "expires_at")
# It waits for nobody: whoever has the row is either noting a use too, or ending the key.
_IF_FREE = (
    sa.select(_keys.c.id)
    .where(_keys.c.id == sa.bindparam("key"))
    .where(sa.func.coalesce(_keys.c.last_used, 0) < sa.bindparam("time"))
    .with_for_update(key_share=True, skip_locked=True)
)
_NOTE_A_USE = (
    sa.update(_keys).where(_keys.c.id.in_(_IF_FREE)).values(last_used=sa.bindparam("time"))
)


@dataclass(frozen=True, slots=True)
class Key:
    id: str
    tenant: str
    digest: bytes = field(repr=False)
    created: int
    revoked: int | None = None
    label: str | None = None
    models: list[str] | None = None  # None: all of its tenant's
    expires_at: int | None = None
    last_used: int | None = None

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and time.time() >= self.expires_at


@dataclass(frozen=True, slots=True)
class NewKey:
    key: Key
    secret: str = field(repr=False)  # empty if it was imported by its hash


def digest_of(key: str) -> bytes:
    # A key is 192 random bits, so a slow hash would add nothing.
    return hashlib.sha256(key.encode(errors="replace")).digest()


class KeyStore:
    def __init__(self, log: ChangeLog) -> None:
        self._database = log.database
        self._log = log

    def add(self, tenant: str, digest: bytes | None = None, **settings: Any) -> NewKey:
        """The settings are named as Key's fields. With a digest, the key exists elsewhere."""
        with self._database.changing() as connection:
            new = self.add_within(connection, tenant, digest, settings)
            self._record(connection, "key import" if digest else "key add", None, new.key)
        return new

    def add_within(
        self,
        connection: sa.Connection,
        tenant: str,
        digest: bytes | None,
        settings: Mapping[str, Any],
    ) -> NewKey:
        _id_of(connection, tenant)
        _require_a_future_expiry(settings)
        if digest and (taken := keys_in(connection, _keys.c.digest == digest)):
            raise ConflictError(f"that hash is already {taken[0].id}, of {taken[0].tenant}")
        secret = self._log.actor.new_secret(KEY_PREFIX)
        identity = f"key_{secrets.token_hex(6)}"
        key = Key(identity, tenant, digest or digest_of(secret), int(time.time()), **settings)
        connection.execute(_keys.insert(), {f.name: getattr(key, f.name) for f in fields(key)})
        return NewKey(key, "" if digest else secret)

    def change(self, identity: str, **settings: Any) -> Key:
        with self._database.changing() as connection:
            _require_a_future_expiry(settings)
            return self._change(connection, "key set", _live_key(connection, identity), settings)

    def rotate(self, identity: str, overlap: int, **settings: Any) -> tuple[NewKey, Key]:
        """Returns its successor, which lasts as long as it was to, and the key as it now is."""
        with self._database.changing() as connection:
            old = _live_key(connection, identity)
            now = int(time.time())
            inherited = {name: getattr(old, name) for name in _SETTINGS}
            if old.expires_at:
                inherited["expires_at"] = now + max(1, old.expires_at - old.created)
            new = self.add_within(connection, old.tenant, None, inherited | settings)
            self._record(connection, "key add", None, new.key, replaces=old.id)
            ends = {"expires_at": min(now + overlap, old.expires_at or now + overlap)}
            return new, self._change(connection, "key rotate", old, ends)

    def revoke(self, given: str) -> Key:
        with self._database.changing() as connection:
            for key in self.revoke_within(connection, _named_by(given)):
                return key
            raise _no_such_key()

    def revoke_within(self, connection: sa.Connection, match: sa.ColumnElement[bool]) -> list[Key]:
        revoked = {"revoked": int(time.time())}
        return [
            key if key.revoked else self._change(connection, "key revoke", key, revoked)
            for key in keys_in(connection, match)
        ]

    def of(self, tenant: str | None) -> list[Key]:
        with self._database.reading() as connection:
            if tenant is None:
                return keys_in(connection, sa.true())
            _id_of(connection, tenant)
            return keys_in(connection, _keys.c.tenant == tenant)

    def labels(self, ids: Sequence[str]) -> dict[str, str | None]:
        labels: dict[str, str | None] = {}
        with self._database.reading() as connection:
            for start in range(0, len(ids), ROWS_PER_READ):
                some = _keys.c.id.in_(ids[start : start + ROWS_PER_READ])
                labels |= {key.id: key.label for key in keys_in(connection, some)}
        return labels

    def note_uses(self, times: Mapping[str, int]) -> None:
        """By a key's id. It is no change of settings, so no gateway reads them again."""
        with self._database.counting() as connection:
            connection.execute(_NOTE_A_USE, [{"key": k, "time": t} for k, t in times.items()])

    def _change(
        self, connection: sa.Connection, action: str, key: Key, settings: Mapping[str, Any]
    ) -> Key:
        connection.execute(sa.update(_keys).where(_keys.c.id == key.id).values(**settings))
        changed = replace(key, **settings)
        self._record(connection, action, key, changed)
        return changed

    def _record(
        self, connection: sa.Connection, action: str, before: Key | None, key: Key, **details: str
    ) -> None:
        changes = from_and_to(_as_recorded(before) if before else {}, _as_recorded(key))
        tenant_id = _id_of(connection, key.tenant)
        self._log.record_for(connection, tenant_id, action, changes, key_id=key.id, **details)


def keys_in(connection: sa.Connection, match: sa.ColumnElement[bool]) -> list[Key]:
    query = sa.select(_keys).where(match).order_by("tenant", "created", "id")
    return [Key(*row) for row in connection.execute(query)]


def _as_recorded(key: Key) -> dict[str, Any]:
    times = {"expires_at": timestamp(key.expires_at), "revoked": timestamp(key.revoked)}
    return {"label": key.label, "models": key.models, **times}


def _id_of(connection: sa.Connection, tenant: str) -> str:
    named = _tenants.c.name == tenant if tenant.isprintable() else sa.false()
    if (identity := connection.scalar(sa.select(_tenants.c.id).where(named))) is None:
        raise no_such_tenant(tenant)
    return str(identity)


def id_or_hash_of(given: str) -> str:
    """What names a key, and is safe to send or log."""
    return given if _ID.fullmatch(given) else digest_of(given).hex()


def _named_by(given: str) -> sa.ColumnElement[bool]:
    """By its id, its SHA-256 in hex, or the key itself, which the database never sees."""
    if _ID.fullmatch(given):
        return _keys.c.id == given
    hashes = [bytes.fromhex(given)] if _HASH.fullmatch(given) else []
    return _keys.c.digest.in_([digest_of(given), *hashes])


def _live_key(connection: sa.Connection, identity: str) -> Key:
    for key in keys_in(connection, _named_by(identity)):
        if key.revoked:
            raise ConflictError(f"{key.id} has been revoked; add a new key")
        return key
    raise _no_such_key()


def _require_a_future_expiry(settings: Mapping[str, Any]) -> None:
    if (expiry := settings.get("expires_at")) is not None and expiry <= time.time():
        raise SetupError(f"the expiry, {timestamp(expiry)}, has passed; to end a key, revoke it")


def _no_such_key() -> NotFoundError:
    # What was given may be a key with a typo in it, so it is not repeated.
    return NotFoundError("there is no such key; `partywall key list` shows their ids")
