"""ChangeLog records who changed what, from what to what, in the change's own transaction.

The ledger cannot forget, so it gets no text about a customer. It gets a salted hash, and the text
goes in a table from which it can be erased.
"""

import hashlib
import json
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from partywall.json_values import Json
from partywall.store import schema
from partywall.store.database import Database
from partywall.store.ledger import Entry, Ledger

_ERASABLE = ("name", "contact", "label")
_KINDS = ("admin", "incident", "restored", "reload")
_erasables = schema.erasables
_identities = schema.identities


@dataclass(frozen=True)
class Actor:
    name: str = "partywall"  # a gateway, acting by itself
    # The digits of the key that it makes, if a retry must be given the same.
    digits: str | None = field(default=None, repr=False)

    def new_secret(self, prefix: str) -> str:
        return prefix + (self.digits or secrets.token_hex(24))


def from_and_to(before: Mapping[str, Any], after: Mapping[str, Any]) -> Json:
    changed = (name for name in after if after[name] != before.get(name))
    return {name: {"from": before.get(name), "to": after[name]} for name in changed}


@dataclass(frozen=True)
class ChangeLog:
    database: Database
    ledger: Ledger
    actor: Actor

    def record(self, connection: sa.Connection, kind: str = "admin", /, **details: Any) -> None:
        self.ledger.append_within(connection, [Entry(kind, details | {"by": self.actor.name})])

    def record_for(
        self, connection: sa.Connection, tenant_id: str, action: str, changes: Json, **details: Any
    ) -> None:
        """`changes` is from `from_and_to`."""
        sealed = {
            name: {end: _sealed(connection, tenant_id, text) for end, text in ends.items()}
            for name, ends in changes.items()
            if name in _ERASABLE
        }
        self.record(
            connection, action=action, tenant=tenant_id, changes=changes | sealed, **details
        )

    def changes(self, after: int) -> Iterator[Json]:
        """With the text put back, unless it has been erased."""
        for row in self.ledger.rows(_KINDS, after=after):
            details = json.loads(row.details)
            if "tenant" in details:
                with self.database.reading() as connection:
                    details |= _opened(connection, details)
            yield {"number": row.number, "time": row.time_ms / 1000, "action": row.kind} | details


def _reference(salt: str, text: str) -> str:
    return f"sha256:{hashlib.sha256(f'{salt}{text}'.encode()).hexdigest()}"


def _sealed(connection: sa.Connection, tenant_id: str, text: str | None) -> str | None:
    if text is None:
        return None
    salt = secrets.token_hex(16)
    reference = _reference(salt, text)
    row = {"reference": reference, "tenant_id": tenant_id, "salt": salt, "text": text}
    connection.execute(_erasables.insert(), row)
    return reference


def _opened(connection: sa.Connection, details: Json) -> Json:
    def text_of(reference: str | None) -> str | None:
        query = sa.select(_erasables.c.salt, _erasables.c.text)
        row = connection.execute(query.where(_erasables.c.reference == reference)).first()
        return str(row.text) if row and _reference(*row) == reference else reference

    changes = details.get("changes", {})
    opened = {
        name: {end: text_of(reference) for end, reference in changes[name].items()}
        for name in changes.keys() & _ERASABLE
    }
    tenant = details["tenant"]
    name = connection.scalar(sa.select(_identities.c.name).where(_identities.c.id == tenant))
    return {"tenant": name or tenant, "tenant_id": tenant, "changes": changes | opened}
