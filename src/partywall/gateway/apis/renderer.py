"""ResponseRenderer turns one job's events into an API's JSON, whole or as a stream.

A stream's chunks must say what the whole response does, and either must carry the receipt.
"""

import secrets
import time
from abc import ABC, abstractmethod
from binascii import b2a_base64
from collections.abc import Iterable
from functools import cached_property
from random import Random
from typing import Any, ClassVar, Generic, TypeVar

from pydantic_core import from_json, to_json

from partywall.errors import RequestError
from partywall.gateway.apis.claims import ResponseClaims
from partywall.gateway.apis.request_body import RequestBody
from partywall.json_values import Json
from partywall.runtimes.events import Delta, Usage
from partywall.runtimes.job import Generation

SomeBody = TypeVar("SomeBody", bound=RequestBody)

# Bytes. The JSON around a token takes up to 75, and all but the rarest tokens fit in the rest.
_SHORTEST_PADDED = 128
_PADDING_STEP = 1024


def new_id(prefix: str) -> str:
    # Random, since a counter would tell one tenant about another's traffic.
    return prefix + secrets.token_hex(16)


def receipt_of(usage: Usage) -> Json:
    return {"receipt": usage.receipt} if usage.receipt else {}


def arguments_of(text: str) -> object:
    """A call's, parsed. They stay text if they were cut short."""
    try:
        return from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError:
        return text


class ResponseRenderer(ABC, Generic[SomeBody]):
    id_prefix: ClassVar[str]
    end_of_stream: ClassVar[bytes] = b"data: [DONE]\n\n"
    names_events: ClassVar[bool] = False  # by each chunk's `type`

    def __init__(self, request_id: str, body: SomeBody, generation: Generation) -> None:
        self.id = request_id
        self.body = body
        self.generation = generation
        self.created = int(time.time())

    @abstractmethod
    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        """Given one delta for each choice, in order."""

    @abstractmethod
    def chunks(self, delta: Delta) -> Iterable[Json]: ...

    @abstractmethod
    def last_chunks(self, usage: Usage) -> Iterable[Json]:
        """The very last has the receipt."""

    @abstractmethod
    def error_chunk(self, error: RequestError) -> Json:
        """Ends a stream that has begun."""

    @staticmethod
    @abstractmethod
    def claims_in(parts: list[Any]) -> ResponseClaims:
        """Reads a saved response back, for `verify`: its chunks, or a list of just the whole."""

    @staticmethod
    def as_sent(saved: Any) -> Any:
        """A whole response, from the part of it that the API's SDK hands on."""
        return saved

    def padding_for(self, *pieces: object) -> str:
        """Goes in a chunk beside the pieces, so that its size on the wire does not show theirs.

        It is random, so that compression does not take it out again.
        """
        size = len(to_json(pieces))
        step = min(max(_SHORTEST_PADDED, 1 << (size - 1).bit_length()), _PADDING_STEP)
        missing = -size % step
        return b2a_base64(self._noise.randbytes(missing))[:missing].decode()

    @cached_property
    def _noise(self) -> Random:
        """Its own, since a shared one would show how much others had drawn."""
        return Random()

    def framed(self, chunk: Json) -> bytes:
        name = f"event: {chunk['type']}\n".encode() if self.names_events else b""
        return name + b"data: " + to_json(chunk) + b"\n\n"
