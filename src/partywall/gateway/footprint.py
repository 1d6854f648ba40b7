"""What a request will take of the gateway's memory, worked out before it is taken.

Each figure is a measured worst case, rounded up. JSON of many small values takes dozens of times
its size as objects, so those are counted first, and limited.
"""

import re

from partywall.errors import RequestError
from partywall.runtimes.events import Delta
from partywall.runtimes.job import Generation

MOST_BYTES_PER_TENANT = 256 * 2**20
MOST_BYTES_IN_ALL = 320 * 2**20
MOST_STRUCTURES = 200_000  # objects, arrays and keys
MOST_VALUES = 1_100_000  # room for a million token ids

_PER_BODY_BYTE = 6  # one emoji makes every character of its string take four
_PER_STRUCTURE = 250
_PER_VALUE = 60
_PER_CHOICE = 2**15
_PER_BODY_BYTE_AND_CHOICE = 2
_PER_TOKEN = 100
_PER_LOGPROB = 700
_PER_INPUT = 2**12  # of an encoder
_PER_POOLED_BYTE = 24
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def of_parsing(body: bytes) -> int:
    """Raises RequestError if it has too many parts."""
    structures, values = _punctuation_in(body)
    if structures > MOST_STRUCTURES or values > MOST_VALUES:
        structures, values = _punctuation_outside_strings(body)
    if structures > MOST_STRUCTURES or values > MOST_VALUES:
        limits = f"{MOST_STRUCTURES:,} objects, arrays and keys, and {MOST_VALUES:,} values"
        raise RequestError(f"A body may have {limits}.", status=413, code="body_too_large")
    return _PER_BODY_BYTE * len(body) + _PER_STRUCTURE * structures + _PER_VALUE * values


def of_choices(generation: Generation, body_bytes: int) -> int:
    """Each has a copy of its prompt, and each document one of its query."""
    if generation.pooling:
        query = len(generation.pooling.query or "")
        return (_PER_INPUT + _PER_BODY_BYTE * query) * generation.choice_count
    copies = _PER_BODY_BYTE_AND_CHOICE * body_bytes * (generation.n - 1)
    return _PER_CHOICE * generation.choice_count + copies


def of_delta(delta: Delta) -> int:
    generated = _PER_TOKEN * delta.token_count + _PER_LOGPROB * delta.logprob_count
    return generated + _PER_POOLED_BYTE * len(delta.pooled)


def _punctuation_in(text: bytes) -> tuple[int, int]:
    return text.count(b"{") + text.count(b"[") + text.count(b":"), text.count(b",")


def _punctuation_outside_strings(body: bytes) -> tuple[int, int]:
    """Stops once either is past its limit."""
    structures = 0
    values = 0
    start = 0
    for count, string in enumerate(_STRING.finditer(body)):
        found = _punctuation_in(body[start : string.start()])
        structures += found[0]
        values += found[1]
        start = string.end()
        if structures > MOST_STRUCTURES or values > MOST_VALUES:
            return structures, values
        if count > MOST_STRUCTURES + MOST_VALUES:  # it is not JSON
            return count, count
    found = _punctuation_in(body[start:])
    return structures + found[0], values + found[1]
