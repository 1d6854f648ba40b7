"""Checks a saved exchange: its receipt's signature, and where it can be, the reply by computing it.

It needs no server. Whatever keeps it from checking is a SetupError, and is never called a mismatch.
"""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from partywall import sse
from partywall.errors import SetupError
from partywall.gateway.apis.api_adapter import endpoint_for
from partywall.gateway.apis.claims import as_before_an_sdk
from partywall.json_values import Json, at
from partywall.receipt_replay import (
    Replayed,
    WeightsMissingError,
    replay_an_encoder,
    replay_receipt,
)
from partywall.receipts import (
    SIGNED_FIELDS,
    SIGNING_VERSION,
    ResponseHash,
    hash_of_request,
    signed_text,
)
from partywall.runtimes.embedded.loading import Host
from partywall.signing import signer_of

_SHOWN = ("id", "time", "tenant", "key_id", "model", "protection")
_RESPONSE_DIFFERS = "the response is not the one that was signed"
# OpenAI's SDK adds this to a request for embeddings, where its caller never sees it.
_ADDED_TO_A_REQUEST = {"encoding_format": "base64"}


@dataclass(frozen=True)
class ReceiptVerdict:
    differences: list[str]
    signed: Json | None = None  # what a sound signature vouches for, with its key
    replayed: Replayed | None = None
    why_not_replayed: str | None = None
    # An SDK has joined its chunks, so only computing it again could check the response.
    was_joined: bool = False
    task: str = "generate"

    @property
    def matches(self) -> bool:
        return not self.differences

    def to_json(self) -> Json:
        result: Json = {"match": self.matches, "differences": self.differences}
        if self.replayed and self.replayed.added:
            result["not_compared"] = self.replayed.added
        # Beside a replay, a signature by an unknown key adds nothing.
        if self.signed and self.matches and (self.signed["key_is_trusted"] or not self.replayed):
            weights = self.replayed and self.replayed.weights
            result |= {"signed": self.signed, "recomputed_with": weights}
        return result


@dataclass(frozen=True)
class _SavedRecord:
    request: Json
    parts: list[Any]  # a stream's chunks, or just the whole response
    receipt: Json
    is_in_chunks: bool

    @property
    def was_joined(self) -> bool:
        return bool(self.request.get("stream")) and not self.is_in_chunks


def check_receipt(
    record: Any, host: Host, source: str | None = None, keys: Collection[str] = ()
) -> ReceiptVerdict:
    """With any `keys`, one of them must have signed it."""
    saved = _read(record)
    receipt = saved.receipt
    if not receipt.keys() & SIGNED_FIELDS:
        if keys:
            return ReceiptVerdict(["the response has no signed receipt"])
        if not receipt:
            raise SetupError("the response has no receipt; only a finished one has")
        if "task" in receipt:  # an encoder's have always been signed
            return ReceiptVerdict(["the response has no signed receipt"])
        replayed = _replay(saved, host, source)
        return ReceiptVerdict(replayed.differences, replayed=replayed)
    # First, so that no model is downloaded on the word of a forged receipt.
    if (key := signer_of(signed_text(receipt), str(receipt.get("signature")))) is None:
        return ReceiptVerdict(["the receipt's signature is wrong"])
    if keys and key not in keys:
        return ReceiptVerdict([f"the receipt is signed by another key, {key}"])
    if receipt.get("signing") != SIGNING_VERSION:
        raise SetupError("the receipt is signed in a later way; use a Partywall that has it")
    signed = {"key": key, "key_is_trusted": bool(keys), **{n: receipt.get(n) for n in _SHOWN}}
    verdict = _check_what_is_signed(saved, host, source, needs_a_replay=bool(source or not keys))
    task = str(receipt.get("task", "generate"))
    return replace(verdict, signed=signed, was_joined=saved.was_joined, task=task)


def _check_what_is_signed(
    saved: _SavedRecord, host: Host, source: str | None, *, needs_a_replay: bool
) -> ReceiptVerdict:
    """An untrusted key shows nothing, so it cannot excuse weights that are missing."""
    if "digest" not in saved.receipt:
        differences = list(_differences_from_the_signed(saved))
        if source and not differences:
            raise SetupError("--model is of no use: only the embedded engine's replies repeat")
        if saved.was_joined and not differences:
            raise SetupError("a stream is signed as it was sent; save its chunks, or its text")
        is_exact = saved.receipt.get("protection") == "exact"
        why = "it is only a count" if is_exact else "its engine's arithmetic is not exact"
        return ReceiptVerdict(differences, why_not_replayed=why)
    try:
        replayed = _replay(saved, host, source)
    except SetupError as error:
        if differences := list(_differences_from_the_signed(saved)):
            return ReceiptVerdict(differences)
        if needs_a_replay or saved.was_joined or not isinstance(error, WeightsMissingError):
            raise
        return ReceiptVerdict([], why_not_replayed=str(error))
    unsigned = _differences_from_the_signed(saved, replayed.added)
    return ReceiptVerdict(replayed.differences or list(unsigned), replayed=replayed)


def _replay(saved: _SavedRecord, host: Host, source: str | None) -> Replayed:
    if "task" in saved.receipt:
        return replay_an_encoder(saved.request, saved.parts, host, source)
    return replay_receipt(saved.request, saved.parts, saved.is_in_chunks, host, source)


def _differences_from_the_signed(saved: _SavedRecord, added: Collection[str] = ()) -> Iterator[str]:
    """`added` has the places of fields that the server is known not to have sent."""
    receipt = saved.receipt
    if hash_of_request(saved.request) != receipt.get("request_sha256"):
        yield "the request is not the one that was signed"
    if saved.was_joined:
        if at(saved.parts[0], "id") not in (None, receipt.get("id")):
            yield _RESPONSE_DIFFERS
        return
    renderer = endpoint_for(saved.request, receipt).renderer
    forms = [saved.parts, [as_before_an_sdk(part, added) for part in saved.parts]]
    if not saved.is_in_chunks:
        forms += [[renderer.as_sent(parts[0])] for parts in forms]
    if all(_hash_of(parts, receipt) != receipt.get("response_sha256") for parts in forms):
        yield _RESPONSE_DIFFERS


def _hash_of(parts: list[Any], receipt: Json) -> str:
    state = ResponseHash(receipt)
    for part in parts:
        state.add(part)
    return state.finish()


def _read(record: Any) -> _SavedRecord:
    if not (isinstance(at(record, "request"), dict) and at(record, "response")):
        raise SetupError('the file should be {"request": {...}, "response": {...}}')
    request = record["request"]
    parts = _parts_of(record["response"])
    stated = at(parts[-1], "receipt") if parts else None
    if at(stated, "api") == "embeddings":
        as_sent = _ADDED_TO_A_REQUEST | request
        request = as_sent if hash_of_request(as_sent) == at(stated, "request_sha256") else request
    is_in_chunks = len(parts) > 1 or (
        bool(request.get("stream")) and _is_a_chunk(record["response"])
    )
    return _SavedRecord(request, parts, stated if isinstance(stated, dict) else {}, is_in_chunks)


def _is_a_chunk(response: Any) -> bool:
    return isinstance(response, list) or (isinstance(response, str) and response.lstrip()[0] != "{")


def _parts_of(response: Any) -> list[Any]:
    """A response whole, or a stream: as a list of its chunks, or as its text."""
    if not isinstance(response, str):
        return response if isinstance(response, list) else [response]
    try:
        # Each of our events is one line, and the blank ones may have been lost in saving it.
        lines = [
            one for event in sse.events_in(f"{response}\n\n") for one in event.data.split("\n")
        ]
        return [json.loads(one) for one in lines or [response] if one.strip() != sse.END_OF_STREAM]
    except (ValueError, RecursionError) as error:
        raise SetupError(f"the response is neither JSON nor a stream of it: {error}") from error
