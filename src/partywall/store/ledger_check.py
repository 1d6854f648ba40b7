"""Finds where a ledger was altered. It trusts nothing in the ledger that it has not checked."""

import json
from collections.abc import Collection

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from partywall.store.ledger import FIRST_HASH, Ledger, chained, signed_text


class AlteredError(Exception):
    pass


class UnknownKeyError(AlteredError):
    """All else holds. It was signed anew, or else by another of the operator's machines."""


def check_ledger(ledger: Ledger, trusted: Collection[str], head: tuple[int, str] | None) -> int:
    """Returns the number of entries, or raises AlteredError. Only a saved head shows a cut tail."""
    # Where the chain may begin. These claims are themselves checked below.
    starts = {0: FIRST_HASH}
    for row in ledger.rows():
        if row.kind == "pruned":
            try:
                claim = json.loads(row.details)
                starts[claim["through"]] = claim["hash"]
            except (ValueError, TypeError, KeyError):
                raise AlteredError(f"entry {row.number} was edited") from None
    count = 0
    last = 0
    signed = 0
    link = FIRST_HASH
    signers = set()
    for count, row in enumerate(ledger.rows(), 1):
        if count == 1 and row.number - 1 in starts:
            last = row.number - 1
            signed = last
            link = starts[last]
        if row.number != last + 1:
            raise AlteredError(f"entry {last + 1} is missing")
        last = row.number
        link = chained(link, row.number, row.time_ms, str(row.kind), str(row.details))
        if link != row.hash or (head and head[0] == last and head[1] != link):
            raise AlteredError(f"entry {last} was edited or moved")
        if row.signature is not None:
            signers.add(_signer_of(str(row.signature), signed + 1, last, link))
            signed = last
    if signed != last:
        raise AlteredError(f"the entries after {signed} are not signed")
    if head and head[0] > last:
        raise AlteredError(f"it ends at entry {last}, and the saved head is entry {head[0]}")
    if unknown := ", ".join(sorted(signers - set(trusted))):
        raise UnknownKeyError(f"it is signed by the unknown key {unknown}; give your own as --key")
    return count


def _signer_of(text: str, first: int, last: int, link: str) -> str:
    key, _, signature = text.partition(":")
    try:
        public = Ed25519PublicKey.from_public_bytes(bytes.fromhex(key))
        public.verify(bytes.fromhex(signature), signed_text(first, last, link))
    except (ValueError, InvalidSignature):
        raise AlteredError(f"the signature on entry {last} is wrong") from None
    return key
