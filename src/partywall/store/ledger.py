"""An append-only record of what happened, and never of what was said.

Each entry's hash covers the one before. The last entry of each batch is a checkpoint: it has a
signature over the batch's range and its own hash, so history cannot be rewritten without the key.

On PostgreSQL, gateways commit to the inbox, and whoever next holds the store's lock chains what is
there. It checks their signatures, and adds an entry that says whose batches those were. So the
chain vouches for no more than the gateways did, and a batch that is missing shows in it.
"""

import hashlib
import json
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import field
from json.encoder import encode_basestring_ascii as _quoted
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from pydantic_core import to_json

from partywall.store import inbox, schema
from partywall.store.database import ROWS_PER_READ, Database, StoreError
from partywall.store.key_files import LEDGER_KEY_FILE, KeyInFile
from partywall.store.usage import add_charges, charges_in
from partywall.values import immutable

FIRST_HASH = "0" * 64

Line = tuple[int, str, str]  # an entry as it is stored: time_ms, kind and details

_LOOKS_AT_THE_INBOX = 20
_SECONDS_BETWEEN_LOOKS = 0.1
_ROWS_PER_PRUNE = 2000
_NO_END = 2**62
_compact = json.JSONEncoder(separators=(",", ":")).encode
_ledger = schema.ledger
_HEAD = sa.select(_ledger.c.number, _ledger.c.hash).order_by(_ledger.c.number.desc()).limit(1)
_COLUMNS = _ledger.columns.keys()
_BARE_HEAD = "SELECT number, hash FROM ledger ORDER BY number DESC LIMIT 1"
_BARE_INSERT = "INSERT INTO ledger VALUES (?, ?, ?, ?, ?, ?)"


@immutable
class Entry:
    kind: str
    details: dict[str, Any]
    time: float = field(default_factory=lambda: time.time())  # so that a test can step it

    def line(self) -> Line:
        # Every request has these two, which hold no text that the quicker encoder would refuse.
        is_routine = self.kind in ("request", "response")
        details = to_json(self.details).decode() if is_routine else _compact(self.details)
        return int(self.time * 1000), self.kind, details


def chained(previous: str, number: int, time_ms: int, kind: str, details: str) -> str:
    """The hash of their JSON array, which `json.dumps` takes longer to write."""
    array = f"[{_quoted(previous)}, {number}, {time_ms}, {_quoted(kind)}, {_quoted(details)}]"
    return hashlib.sha256(array.encode()).hexdigest()


def signed_text(first: int, last: int, last_hash: str) -> bytes:
    return f"partywall ledger 1 {first} {last} {last_hash}".encode()


def rows_in(connection: sa.Connection, *conditions: Any) -> Iterator[sa.Row[Any]]:
    """The chain, as it is stored."""
    query = sa.select(_ledger).where(*conditions).order_by(_ledger.c.number)
    return iter(connection.execute(query.execution_options(yield_per=ROWS_PER_READ)))


def origins_of(arrivals: Iterable[inbox.WaitingBatch]) -> dict[str, Any]:
    """Each unbroken run of one writer's batches, and how many were thrown out as altered."""
    runs: list[dict[str, Any]] = []
    latest: dict[tuple[str, str], dict[str, Any]] = {}
    altered = 0
    for _, batch, key in arrivals:
        if batch is None:
            altered += 1
            continue
        run = latest.get((batch.writer, key))
        if run is None or run["last"] != batch.number - 1:
            run = {"writer": batch.writer, "key": key, "resumes": batch.resumes}
            run["first"] = batch.number
            latest[batch.writer, key] = run
            runs.append(run)
        run["last"] = batch.number
    return {"runs": runs, "altered": altered}


class Ledger:
    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self.key = KeyInFile(folder, LEDGER_KEY_FILE)

    @property
    def has_a_key(self) -> bool:
        return self.key.exists

    @property
    def public_key(self) -> str:
        return self.key.public

    def append(self, entries: Sequence[Entry]) -> None:
        with self._database.writing() as connection:
            self.append_within(connection, entries)

    def append_within(self, connection: sa.Connection, entries: Sequence[Entry]) -> None:
        """So that a change and its record happen together, after all that was committed before."""
        newest = inbox.newest_id(connection)
        while newest and self._chain_some_within(connection, newest):
            pass
        self._extend(connection, [entry.line() for entry in entries])

    def append_bare(self, connection: sqlite3.Connection, entries: Sequence[Entry]) -> None:
        if entries:
            last, link = connection.execute(_BARE_HEAD).fetchone() or (0, FIRST_HASH)
            lines = [entry.line() for entry in entries]
            connection.executemany(_BARE_INSERT, self._rows_after(last, link, lines))

    def chain_some(self) -> bool:
        """From the inbox, unless another is at it. Returns whether there is more to do."""
        with self._database.writing_if_free() as connection:
            if connection is None or not (newest := inbox.newest_id(connection)):
                return False
            return self._chain_some_within(connection, newest)

    def _chain_some_within(self, connection: sa.Connection, newest: int) -> bool:
        arrivals, ids = inbox.take(self._database, connection)
        if arrivals:
            lines = [line for _, batch, _ in arrivals if batch for line in batch.entries]
            self._extend(connection, [*lines, Entry("batches", origins_of(arrivals)).line()])
            add_charges(connection, charges_in(connection, arrivals))
        return len(ids) == inbox.BATCHES_PER_READ and ids[-1] < newest

    def _extend(self, connection: sa.Connection, lines: Sequence[Line]) -> None:
        if lines:
            last, link = connection.execute(_HEAD).first() or (0, FIRST_HASH)
            rows = self._rows_after(last, link, lines)
            named = [dict(zip(_COLUMNS, row, strict=True)) for row in rows]
            self._database.insert_many(connection, _ledger, named)

    def _rows_after(self, last: int, link: str, lines: Sequence[Line]) -> list[list[Any]]:
        rows: list[list[Any]] = []
        for number, line in enumerate(lines, last + 1):
            link = chained(link, number, *line)
            rows.append([number, *line, link, None])
        rows[-1][-1] = self.key.sign(signed_text(last + 1, last + len(rows), link))
        return rows

    def head(self, *, with_the_inbox: bool = True) -> tuple[int, str]:
        if with_the_inbox:
            self._catch_up()
        with self._database.reading() as connection:
            number, link = connection.execute(_HEAD).first() or (0, FIRST_HASH)
        return number, link

    @contextmanager
    def at_one_moment(self) -> Iterator[sa.Connection]:
        """For several readings that no append or prune comes between."""
        with self._database.reading() as connection:
            yield connection

    def rows(
        self,
        kinds: Collection[str] = (),
        *,
        after: int = 0,
        since: int = 0,
        until: int = _NO_END // 1000,
    ) -> Iterator[sa.Row[Any]]:
        """In order, with all that were committed before the call. With no `kinds`, of every kind.

        Any that could not be chained in time come last, with the next numbers and no hash.
        """
        newest = self._catch_up()
        times = (since * 1000, until * 1000)
        with self._database.reading() as connection:
            wanted = (_ledger.c.number > after) & _ledger.c.time_ms.between(*times)
            yield from rows_in(connection, wanted, _ledger.c.kind.in_(kinds) if kinds else True)
            last, _ = connection.execute(_HEAD).first() or (0, FIRST_HASH)
            batches = (batch for _, batch, _ in inbox.waiting(connection, newest) if batch)
            lines = (line for batch in batches for line in batch.entries)
            unchained = ((number, *line, None, None) for number, line in enumerate(lines, last + 1))
            for row in map(sa.result_tuple(_COLUMNS), unchained):
                is_in_range = row.number > after and times[0] <= row.time_ms <= times[1]
                if is_in_range and (not kinds or row.kind in kinds):
                    yield row

    def pruned_until(self) -> float | None:
        """The time of the oldest entry, if any before it have been pruned."""
        oldest = sa.select(_ledger.c.number, _ledger.c.time_ms).order_by(_ledger.c.number).limit(1)
        with self._database.reading() as connection:
            number, time_ms = connection.execute(oldest).first() or (1, 0)
        return time_ms / 1000 if number > 1 else None

    def _catch_up(self) -> int:
        """Has what is now in the inbox chained, if that can soon be done. Returns its last id."""
        with self._database.reading() as connection:
            newest = inbox.newest_id(connection)
        for look in range(_LOOKS_AT_THE_INBOX if newest else 0):
            with self._database.reading() as connection:
                if not (signers := inbox.signers_up_to(connection, newest)):
                    break
            time.sleep(_SECONDS_BETWEEN_LOOKS * bool(look))
            # A reader must bring no new key into the ledger, and may have no right to write.
            if self.key.exists and self.key.public in signers:
                with suppress(StoreError):
                    self.chain_some()
        return newest

    def entries(self) -> Iterator[Entry]:
        return (Entry(r.kind, json.loads(r.details), r.time_ms / 1000) for r in self.rows())

    def prune_some(self, before: float) -> bool:
        """Drops a few batches from the start, and signs where the chain now begins.

        Returns whether it did. It holds the store's lock, so a large prune is many calls.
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
