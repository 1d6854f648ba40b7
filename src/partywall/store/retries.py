"""Retries keeps the answers to admin requests, so that one which is sent again takes effect once.

A key that a request made is not kept. It is derived from a stored nonce and the caller's own
credential, so only that caller can be given it again.
"""

import hashlib
import hmac
import json
import secrets
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import sqlalchemy as sa

from partywall.errors import ConflictError
from partywall.json_values import Json
from partywall.store import schema
from partywall.store.database import Database

_SECONDS_KEPT = 86_400
_KEY_DIGITS = 48
_retries = schema.retries


@dataclass(frozen=True)
class Attempt:
    credential: str = field(repr=False)
    idempotency_key: str
    request: str = field(repr=False)  # all that it asks for

    def keyed_hash(self, purpose: str, text: str) -> str:
        message = f"{purpose} {text}".encode(errors="surrogatepass")
        return hmac.new(self.credential.encode(), message, hashlib.sha256).hexdigest()


class Retries:
    def __init__(self, database: Database) -> None:
        self._database = database

    def once(self, attempt: Attempt, work: Callable[[str], Json], *, is_quick: bool) -> Json:
        """`work` is given the digits for any key that it makes.

        Quick work is one transaction with its answer. Slow work must itself be safe to repeat.
        """
        identity = attempt.keyed_hash("id", attempt.idempotency_key)
        request = attempt.keyed_hash("request", attempt.request)
        with self._database.as_one_change() if is_quick else nullcontext():
            with self._database.writing() as connection:
                old = _retries.c.created < time.time() - _SECONDS_KEPT
                connection.execute(sa.delete(_retries).where(old))
                first = connection.execute(
                    _retries.select().where(_retries.c.id == identity)
                ).first()
            if first and first.request != request:
                raise ConflictError("that Idempotency-Key was used for another request")
            nonce = first.nonce if first else secrets.token_hex(16)
            digits = attempt.keyed_hash("key", nonce)[:_KEY_DIGITS]
            if first:
                again: Json = json.loads(first.response.replace(nonce, digits))
                return again
            answer = work(digits)
            row = {"id": identity, "request": request, "nonce": nonce, "created": int(time.time())}
            row["response"] = json.dumps(answer).replace(digits, nonce)
            with self._database.writing() as connection:
                self._database.is_first_to_insert(connection, _retries, **row)
            return answer
