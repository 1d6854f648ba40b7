"""Turns the ids in lasting records into tenants' names, and a name that someone gives into ids."""

from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sa

from partywall.errors import NotFoundError
from partywall.store import schema

_identities = schema.identities
_tenants = schema.tenants


class Names(NamedTuple):
    by_id: dict[str, str]  # but for those that were erased
    new_ids: dict[str, str]  # by the name that stood for an id before migration 0008

    def of(self, identity: str) -> str:
        return self.by_id.get(identity, identity)


def names_in(connection: sa.Connection, ids: Collection[str] | None = None) -> Names:
    query = sa.select(_identities).where(_identities.c.name.is_not(None))
    rows = connection.execute(
        query if ids is None else query.where(_identities.c.id.in_(ids))
    ).all()
    new_ids = {row.former_id: row.id for row in rows if row.former_id}
    return Names({row.id: row.name for row in rows}, new_ids)


def ids_meant_by(connection: sa.Connection, given: str, *, every_holder: bool = False) -> list[str]:
    """A name means its present holder, or else all its past ones. An id is exact."""
    if given.isprintable():
        holder = connection.scalar(sa.select(_tenants.c.id).where(_tenants.c.name == given))
        if holder and not every_holder:
            return [holder]
        matches = sa.or_(*(column == given for column in _identities.columns))
        if ids := list(connection.scalars(sa.select(_identities.c.id).where(matches))):
            return ids
    raise no_such_tenant(given)


def id_now(connection: sa.Connection, earlier: str) -> str:
    query = sa.select(_identities.c.id).where(_identities.c.former_id == earlier)
    return connection.scalar(query) or earlier


def no_such_tenant(name: str) -> NotFoundError:
    return NotFoundError(f"there is no tenant {name[:80]!r}; `partywall tenant list` shows them")
