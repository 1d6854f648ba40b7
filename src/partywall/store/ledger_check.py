"""Finds where a ledger was altered. It trusts nothing in the ledger that it has not checked."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from partywall.errors import SetupError
from partywall.signing import signer_of
from partywall.store import inbox, schema
from partywall.store.ledger import FIRST_HASH, Ledger, chained, origins_of, rows_in, signed_text

Head = tuple[int, str]  # an entry's number and hash


class AlteredError(Exception):
    pass


class UnknownKeyError(AlteredError):
    """All else holds. It was signed anew, or else by another of the operator's machines."""


def check_ledger(ledger: Ledger, trusted: Collection[str], head: Head | None) -> int:
    """Returns the number of entries, or raises AlteredError. Only a saved head shows a cut tail.

    Raises SetupError if all else holds, but the head's entry has been pruned.
    """
    with ledger.at_one_moment() as connection:
        starts = _starts_in(rows_in(connection, schema.ledger.c.kind == "pruned"))
        first, last, signers = _follow_the_chain(rows_in(connection), starts, head)
        writers = _Writers(is_pruned=first > 1)
        for row in rows_in(connection, schema.ledger.c.kind == "batches"):
            writers.follow(row.details, f"before entry {row.number}")
        writers.compare_with(connection)
        waiting = list(inbox.waiting(connection))
        writers.follow(json.dumps(origins_of(waiting)), "in the inbox")
        signers |= writers.signers
    if head and head[0] > last:
        raise AlteredError(f"it ends at entry {last}, and the saved head is entry {head[0]}")
    if head and starts.get(head[0], head[1]) != head[1]:
        raise AlteredError(f"entry {head[0]} was edited or moved")
    if unknown := ", ".join(sorted(signers - set(trusted))):
        raise UnknownKeyError(f"it is signed by the unknown key {unknown}; give your own as --key")
    if head and head[0] < first and head[0] not in starts:
        raise SetupError(
            f"the saved head, entry {head[0]}, has been pruned, so it cannot be checked; "
            f"give one from entry {first} on"
        )
    return last - first + 1 + sum(len(batch.entries) for _, batch, _ in waiting if batch)


class _Writers:
    """Follows each gateway's batches, which must all be there, once each."""

    def __init__(self, *, is_pruned: bool) -> None:
        self.signers: set[str] = set()
        self._is_pruned = is_pruned
        self._last: dict[str, int] = {}

    def follow(self, details: str, place: str) -> None:
        try:
            origins = json.loads(details)
            if origins["altered"]:
                raise AlteredError(f"a gateway's batch {place} was edited or forged")
            for run in origins["runs"]:
                self._follow_one(place, **run)
        except (ValueError, TypeError, KeyError):
            raise AlteredError(f"the list of batches {place} was edited") from None

    def compare_with(self, connection: sa.Connection) -> None:
        """A mark that was moved ahead would make new batches pass for copies."""
        for writer, mark in connection.execute(sa.select(schema.batches)):
            if self._last.get(writer, mark) != mark:
                last = self._last[writer]
                raise AlteredError(f"it ends at batch {last} of writer {writer}, and not at {mark}")

    def _follow_one(
        self, place: str, writer: str, key: str, first: int, last: int, resumes: bool
    ) -> None:
        due = self._last.get(writer, first - 1 if self._is_pruned else 0) + 1
        if first < due:
            raise AlteredError(f"batch {first} of writer {writer} is repeated {place}")
        if first > due and not resumes:
            raise AlteredError(f"batch {due} of writer {writer} is missing {place}")
        self._last[writer] = last
        self.signers.add(key)


def _starts_in(prunings: Iterable[sa.Row[Any]]) -> dict[int, str]:
    """Where the chain may begin. These claims are in the chain, and so are checked with it."""
    starts = {0: FIRST_HASH}
    for row in prunings:
        try:
            claim = json.loads(row.details)
            starts[claim["through"]] = str(claim["hash"])
        except (ValueError, TypeError, KeyError):
            raise AlteredError(f"entry {row.number} was edited") from None
    return starts


def _follow_the_chain(
    rows: Iterable[Sequence[Any]], starts: dict[int, str], head: Head | None
) -> tuple[int, int, set[str]]:
    """Returns its first and last numbers, and the keys that have signed it."""
    first = 1
    last = 0
    signed = 0
    link = FIRST_HASH
    signers = set()
    for count, (number, time_ms, kind, details, stated, signature) in enumerate(rows):
        if not count and number - 1 in starts:
            first = number
            last = number - 1
            signed = last
            link = starts[last]
        if number != last + 1:
            raise AlteredError(f"entry {last + 1} is missing")
        last = number
        link = chained(link, number, time_ms, str(kind), str(details))
        if link != stated or (head and head[0] == last and head[1] != link):
            raise AlteredError(f"entry {last} was edited or moved")
        if signature is not None:
            signers.add(_signer_of(str(signature), signed + 1, last, link))
            signed = last
    if signed != last:
        raise AlteredError(f"the entries after {signed} are not signed")
    return first, last, signers


def _signer_of(text: str, first: int, last: int, link: str) -> str:
    if (key := signer_of(signed_text(first, last, link), text)) is None:
        raise AlteredError(f"the signature on entry {last} is wrong")
    return key
