"""An append-only record of what happened, and never of what was said.

Each entry's hash covers the one before. The last entry of each batch is a checkpoint: it has a
signature over the batch's range and its own hash, so history cannot be rewritten without the key.
"""

import hashlib
import json
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from partywall.store import schema
from partywall.store.database import ROWS_PER_READ, Database
from partywall.store.key_files import secret_in

FIRST_HASH = "0" * 64
KEY_FILE = "ledger.key"

_ROWS_PER_PRUNE = 2000
_NO_END = 2**62
_compact = json.JSONEncoder(separators=(",", ":")).encode
_ledger = schema.ledger
_HEAD = sa.select(_ledger.c.number, _ledger.c.hash).order_by(_ledger.c.number.desc()).limit(1)
_INSERT = _ledger.insert()
_BARE_HEAD = "SELECT number, hash FROM ledger ORDER BY number DESC LIMIT 1"
_BARE_INSERT = "INSERT INTO ledger VALUES (:number, :time_ms, :kind, :details, :hash, :signature)"


@dataclass(frozen=True, slots=True)
class Entry:
    kind: str
    details: dict[str, Any]
    time: float = field(default_factory=lambda: time.time())  # so that a test can step it


def chained(previous: str, number: int, time_ms: int, kind: str, details: str) -> str:
    return hashlib.sha256(
        json.dumps([previous, number, time_ms, kind, details]).encode()
    ).hexdigest()


def signed_text(first: int, last: int, last_hash: str) -> bytes:
    return f"partywall ledger 1 {first} {last} {last_hash}".encode()


class Ledger:
    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._folder = folder

    @cached_property
    def _key(self) -> Ed25519PrivateKey:
        secret = secret_in(self._folder, KEY_FILE)
        return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(secret))

    @property
    def has_a_key(self) -> bool:
        """Any use of the key makes one."""
        return (self._folder / KEY_FILE).exists()

    @cached_property
    def public_key(self) -> str:
        return self._key.public_key().public_bytes_raw().hex()

    def append(self, entries: Sequence[Entry]) -> None:
        with self._database.writing() as connection:
            self.append_within(connection, entries)

    def append_within(self, connection: sa.Connection, entries: Sequence[Entry]) -> None:
        """So that a change and its record happen together, or not at all."""
        if entries:
            last, link = connection.execute(_HEAD).first() or (0, FIRST_HASH)
            connection.execute(_INSERT, self._rows_after(last, link, entries))

    def append_bare(self, connection: sqlite3.Connection, entries: Sequence[Entry]) -> None:
        if entries:
            last, link = connection.execute(_BARE_HEAD).fetchone() or (0, FIRST_HASH)
            connection.executemany(_BARE_INSERT, self._rows_after(last, link, entries))

    def _rows_after(self, last: int, link: str, entries: Sequence[Entry]) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        for number, entry in enumerate(entries, last + 1):
            row: dict[str, Any] = {"number": number, "time_ms": int(entry.time * 1000)}
            row |= {"kind": entry.kind, "details": _compact(entry.details)}
            link = chained(link, **row)
            rows.append({**row, "hash": link, "signature": None})
        signature = self._key.sign(signed_text(last + 1, last + len(rows), link))
        rows[-1]["signature"] = f"{self.public_key}:{signature.hex()}"
        return rows

    def head(self) -> tuple[int, str]:
        with self._database.reading() as connection:
            number, link = connection.execute(_HEAD).first() or (0, FIRST_HASH)
        return number, link

    @contextmanager
    def at_one_moment(self) -> Iterator[Callable[..., Iterator[sa.Row[Any]]]]:
        """For several readings that no append or prune comes between."""

        def rows(kinds: Sequence[str] = ()) -> Iterator[sa.Row[Any]]:
            query = sa.select(_ledger).order_by(_ledger.c.number)
            query = query.where(_ledger.c.kind.in_(kinds)) if kinds else query
            return iter(connection.execute(query.execution_options(yield_per=ROWS_PER_READ)))

        with self._database.reading() as connection:
            yield rows

    def rows(self) -> Iterator[sa.Row[Any]]:
        """As stored, in order, and all from one moment."""
        with self.at_one_moment() as rows:
            yield from rows()

    def entries(self) -> Iterator[Entry]:
        return (Entry(r.kind, json.loads(r.details), r.time_ms / 1000) for r in self.rows())

    def prune_some(self, before: float) -> bool:
        """Drops a few batches from the start, and signs where the chain now begins.

        Returns whether it did. Requests wait for each call, so a large prune is many.
        """
        number = _ledger.c.number
        checkpoints = _ledger.c.signature.is_not(None)
        with self._database.writing() as connection:
            first = connection.scalar(sa.select(sa.func.min(number))) or 0
            far = sa.select(number).where(checkpoints, number >= first + _ROWS_PER_PRUNE)
            within = number <= (connection.scalar(far.order_by(number).limit(1)) or _NO_END)
            kept = sa.select(sa.func.min(number)).where(within, _ledger.c.time_ms >= before * 1000)
            old = number < (connection.scalar(kept) or _NO_END)
            if (end := connection.execute(_HEAD.where(within, old, checkpoints)).first()) is None:
                return False
            self.append_within(connection, [Entry("pruned", {"through": end[0], "hash": end[1]})])
            connection.execute(sa.delete(_ledger).where(number <= end[0]))
        return True
