"""Signs an exchange. Its receipt gets hashes of the request and the response, and a signature.

The hashes are of JSON values and not of bytes, so they hold however a client has saved them.
"""

import hashlib
import json
from typing import Any

from partywall.json_values import Json
from partywall.signing import SigningKey

SIGNING_VERSION = 1
# What signing adds to a receipt.
SIGNED_FIELDS = ["signing", "id", "time", "tenant", "key_id", "model", "protection"]
SIGNED_FIELDS += ["request_sha256", "response_sha256", "signature"]

_CHUNKS_AT_ONCE = 16
_LARGEST_EXACT = 2**53
_AS_THEY_ARE = {str, int, bool}
_encode = json.JSONEncoder(separators=(",", ":"), sort_keys=True, check_circular=False).encode


def canonical(value: Any) -> bytes:
    return _encode(_plain(value, None)).encode()


def _plain(value: Any, receipt: Json | None) -> Any:
    """Given the receipt, it is for a response: that counts as empty, and nulls as absent."""
    if isinstance(value, dict):
        plain = {}
        for name, one in value.items():
            if type(one) in _AS_THEY_ARE:
                plain[name] = one
            elif one is None:
                if receipt is None:  # an SDK adds one for each field that it knows and was not sent
                    plain[name] = None
            else:
                plain[name] = {} if one == receipt else _plain(one, receipt)
        return plain
    if isinstance(value, list | tuple):
        return [one if type(one) in _AS_THEY_ARE else _plain(one, receipt) for one in value]
    # Many tools write 1.0 as 1.
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < _LARGEST_EXACT
    return int(value) if is_whole else value


def hash_of_request(body: Any) -> str:
    return hashlib.sha256(canonical(body)).hexdigest()


def signed_text(receipt: Json) -> bytes:
    unsigned = {name: value for name, value in receipt.items() if name != "signature"}
    return b"partywall receipt 1 " + canonical(unsigned)


class ResponseHash:
    """Of an array: a stream's chunks in order, or just the whole response."""

    def __init__(self, receipt: Json) -> None:
        self._receipt = receipt
        self._state = hashlib.sha256()
        self._lead = "["
        self._waiting: list[Any] = []  # many chunks take little longer to encode than one

    def add(self, part: Any) -> None:
        if len(self._waiting) == _CHUNKS_AT_ONCE:
            self._state.update((self._lead + _encode(self._waiting)[1:-1]).encode())
            self._lead = ","
            self._waiting = []
        self._waiting.append(_plain(part, self._receipt))

    def finish(self) -> str:
        self._state.update((self._lead + _encode(self._waiting)[1:]).encode())
        return self._state.hexdigest()


class ReceiptSigner:
    """For one response. Each part must be shown to it just before it is serialised."""

    def __init__(self, key: SigningKey, facts: Json) -> None:
        self.receipt = {"signing": SIGNING_VERSION, **facts}
        self._key = key
        self._hash = ResponseHash(self.receipt)

    def show(self, part: Json) -> Json:
        """The part that holds the receipt is the last, and the receipt is then completed."""
        self._hash.add(part)
        if "receipt" in part:
            self.receipt["response_sha256"] = self._hash.finish()
            self.receipt["signature"] = self._key.sign(signed_text(self.receipt))
        return part
