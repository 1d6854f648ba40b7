"""CredentialStore owns the admin port's named credentials, of which only hashes are kept."""

import secrets
import time
from dataclasses import asdict, dataclass, field, replace

import sqlalchemy as sa

from partywall.errors import ConflictError, NotFoundError
from partywall.store import schema
from partywall.store.changes import ChangeLog, from_and_to
from partywall.store.key_store import digest_of

CREDENTIAL_PREFIX = "pwa_"
_credentials = schema.credentials
_sign_outs = schema.sign_outs


@dataclass(frozen=True, slots=True)
class Credential:
    id: str
    name: str
    role: str
    digest: bytes = field(repr=False)
    created: int
    revoked: int | None = None


class CredentialStore:
    def __init__(self, log: ChangeLog) -> None:
        self._database = log.database
        self._log = log

    def add(self, name: str, role: str) -> tuple[Credential, str]:
        """With its key."""
        secret = self._log.actor.new_secret(CREDENTIAL_PREFIX)
        identity = f"cred_{secrets.token_hex(6)}"
        new = Credential(identity, name, role, digest_of(secret), int(time.time()))
        with self._database.changing() as connection:
            live = (_credentials.c.name == name) & _credentials.c.revoked.is_(None)
            if credentials_in(connection, live):
                raise ConflictError(f"there is a credential {name!r}; revoke it, or pick a name")
            connection.execute(_credentials.insert(), asdict(new))
            self._record(connection, "credential add", new, None, role)
        return new, secret

    def revoke(self, identity: str) -> Credential:
        match = _credentials.c.id == identity if identity.isprintable() else sa.false()
        with self._database.changing() as connection:
            for credential in self.revoke_within(connection, match):
                return credential
            raise NotFoundError("there is no such credential; `partywall credential list` has ids")

    def revoke_within(
        self, connection: sa.Connection, match: sa.ColumnElement[bool]
    ) -> list[Credential]:
        now = int(time.time())
        found = credentials_in(connection, match)
        for one in (one for one in found if not one.revoked):
            update = sa.update(_credentials).where(_credentials.c.id == one.id)
            connection.execute(update.values(revoked=now))
            self._record(connection, "credential revoke", one, one.role, None)
        return [replace(one, revoked=one.revoked or now) for one in found]

    def sign_out(self, session: str, expires: int) -> None:
        """Ends a session of the console's, on every gateway."""
        with self._database.changing() as connection:
            connection.execute(sa.delete(_sign_outs).where(_sign_outs.c.expires < time.time()))
            row = {"session": session, "expires": expires}
            self._database.is_first_to_insert(connection, _sign_outs, **row)

    def all(self) -> list[Credential]:
        with self._database.reading() as connection:
            return credentials_in(connection, sa.true())

    def _record(
        self, connection: sa.Connection, action: str, one: Credential, *roles: str | None
    ) -> None:
        changes = from_and_to(*({"role": role} for role in roles))
        facts = {"credential": one.name, "credential_id": one.id, "changes": changes}
        self._log.record(connection, action=action, **facts)


def credentials_in(connection: sa.Connection, match: sa.ColumnElement[bool]) -> list[Credential]:
    query = sa.select(_credentials).where(match).order_by("created", "id")
    return [Credential(*row) for row in connection.execute(query)]
