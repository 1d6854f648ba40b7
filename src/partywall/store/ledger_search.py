"""Finds ledger entries by what they are about, newest first."""

import json
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from partywall.store import schema
from partywall.store.identities import ids_meant_by
from partywall.store.ledger import Ledger

_ledger = schema.ledger


@dataclass(frozen=True)
class LedgerFilter:
    kind: str | None = None
    tenant: str | None = None  # a name or an id
    text: str | None = None  # anywhere in the details, in any case
    since: float | None = None
    until: float | None = None


def newest_entries(
    ledger: Ledger, wanted: LedgerFilter, before: int, count: int
) -> list[sa.Row[Any]]:
    """Only those that have been chained. `before` is an entry's number."""
    ledger.head()  # which chains what is in the inbox
    with ledger.at_one_moment() as connection:
        query = sa.select(_ledger).where(_ledger.c.number < before)
        if wanted.kind:
            query = query.where(_ledger.c.kind == wanted.kind)
        if wanted.tenant:
            marks = (f'"tenant":"{one}"' for one in ids_meant_by(connection, wanted.tenant))
            query = query.where(sa.or_(*map(_has, marks)))
        if wanted.text:
            query = query.where(sa.or_(*map(_has, _spellings_of(wanted.text))))
        if wanted.since is not None:
            query = query.where(_ledger.c.time_ms >= int(wanted.since * 1000))
        if wanted.until is not None:
            query = query.where(_ledger.c.time_ms <= int(wanted.until * 1000))
        return list(connection.execute(query.order_by(_ledger.c.number.desc()).limit(count)))


def _has(text: str) -> sa.ColumnElement[bool]:
    return _ledger.c.details.icontains(text, autoescape=True)


def _spellings_of(text: str) -> set[str]:
    """Within a JSON string. Some entries escape all but ASCII, and others do not."""
    return {json.dumps(text, ensure_ascii=escaped)[1:-1] for escaped in (True, False)}
