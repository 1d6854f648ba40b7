"""Finds where a ledger was altered. It trusts nothing in the ledger that it has not checked."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sqlalchemy as sa
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from partywall.errors import SetupError
from partywall.store.ledger import FIRST_HASH, Ledger, chained, signed_text

Head = tuple[int, str]  # an entry's number and hash


class AlteredError(Exception):
    pass


class UnknownKeyError(AlteredError):
    """All else holds. It was signed anew, or else by another of the operator's machines."""


def check_ledger(ledger: Ledger, trusted: Collection[str], head: Head | None) -> int:
    """Returns the number of entries, or raises AlteredError. Only a saved head shows a cut tail.

    Raises SetupError if all else holds, but the head's entry has been pruned.
    """
    with ledger.at_one_moment() as rows:
        starts = _starts_in(rows(kinds=["pruned"]))
        first, last, signers = _follow_the_chain(rows(), starts, head)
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
    return last - first + 1


def _starts_in(prunings: Iterable[sa.Row[Any]]) -> dict[int, str]:
    """Where the chain may begin. These claims are in the chain, and so are checked with it."""
    starts = {0: FIRST_HASH}
    for row in prunings:
        try:
            claim = json.loads(row.details)
            starts[claim["through"]] = claim["hash"]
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
    key, _, signature = text.partition(":")
    try:
        public = Ed25519PublicKey.from_public_bytes(bytes.fromhex(key))
        public.verify(bytes.fromhex(signature), signed_text(first, last, link))
    except (ValueError, InvalidSignature):
        raise AlteredError(f"the signature on entry {last} is wrong") from None
    return key
