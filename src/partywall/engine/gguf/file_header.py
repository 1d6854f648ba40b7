"""Reads the header of a GGUF file: its metadata, and where its tensors lie.

The `gguf` library's reader takes seconds over a large vocabulary, and believes every count.
"""

import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from partywall.engine.checkpoint import UnsupportedModelError
from partywall.engine.gguf.tensor_types import TENSOR_TYPES, TYPE_NAMES
from partywall.errors import SetupError

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
# struct's code for each type of value, by its number. A dash is no number.
_NUMBERS = {number: code for number, code in enumerate("BbHhIif?--Qqd") if code != "-"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")
# Several times what a vocabulary of 262,144 tokens needs.
_MOST_BYTES = 2**27
_MOST_ITEMS = 2**23
_MOST_ENTRIES = 2**16


class ListedTensor(NamedTuple):
    """A tensor as a header lists it."""

    name: str
    shape: tuple[int, ...]  # with a row's length last
    type_name: str
    start: int  # in bytes

    @property
    def size(self) -> int:
        return TENSOR_TYPES[self.type_name].bytes_for(math.prod(self.shape))


class GgufHeader(NamedTuple):
    """All of one file but its tensors' values."""

    metadata: dict[str, Any]
    tensors: list[ListedTensor]


def damaged(file: object, reason: str) -> SetupError:
    return SetupError(f"{file} is truncated or damaged; download it again ({reason})")


def quoted(stated: object) -> str:
    """Something that a file says, fit for a message of one line."""
    return repr(stated)[:80]


class _HeaderCursor:
    """Takes values from the start of a file, and fetches only as much of it as they need."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.position = 0
        self._chunks = chunks
        self._data = bytearray()
        self._items_left = _MOST_ITEMS

    def reach(self, end: int) -> None:
        if end > _MOST_BYTES:
            raise ValueError("its header states an impossible length")
        while len(self._data) < end:
            if (chunk := next(self._chunks, None)) is None:
                raise ValueError("it ends within its header")
            self._data += chunk

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        start = self.position
        self.position += layout.size
        self.reach(self.position)
        return layout.unpack_from(self._data, start)

    def count(self, code: str, most: int, of: str) -> int:
        number: int = self.numbers(code, 1)[0]
        if number > most:
            raise ValueError(f"it claims to have {number} {of}")
        return number

    def strings(self, count: int) -> list[str]:
        """A header is nearly all strings, so this loop makes as few calls as it can."""
        data = self._data
        end = self.position
        found = []
        for _ in range(count):
            start = end + _LENGTH.size
            if start > len(data):
                self.reach(start)
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end > len(data):
                self.reach(end)
            found.append(data[start:end].decode())
        self.position = end
        return found

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind not in _NUMBERS:
            raise ValueError(f"its metadata has a value of type {kind}")
        return list(self.numbers(_NUMBERS[kind], count))

    def value(self) -> Any:
        (kind,) = self.numbers("I", 1)
        if kind == _ARRAY:
            (kind,) = self.numbers("I", 1)
            count = self.count("Q", self._items_left, "items in an array")
            self._items_left -= count
            return self.values(kind, count)
        (value,) = self.values(kind, 1)
        # Its shortest decimal is what config.json had: 1e-05, and not 9.99999974e-06.
        is_single = _NUMBERS.get(kind) == "f"
        return float(np.format_float_scientific(np.float32(value))) if is_single else value


def parse_header(chunks: Iterator[bytes], file: str) -> GgufHeader:
    cursor = _HeaderCursor(chunks)
    try:
        _check_version(cursor, file)
        tensor_count = cursor.count("Q", _MOST_ENTRIES, "tensors")
        key_count = cursor.count("Q", _MOST_ENTRIES, "keys")
        metadata = {cursor.strings(1)[0]: cursor.value() for _ in range(key_count)}
        if len(metadata) < key_count:
            raise ValueError("its metadata has a key twice")
        tensors = [_tensor(cursor, file) for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError(f"its alignment is {quoted(alignment)}")
        if any(tensor.start % alignment for tensor in tensors):
            raise ValueError("a tensor is out of alignment")
    except UnicodeDecodeError as error:
        raise damaged(file, "its header has text that is not UTF-8") from error
    except ValueError as error:
        raise damaged(file, str(error)) from error
    data = -(-cursor.position // alignment) * alignment
    return GgufHeader(metadata, [one._replace(start=data + one.start) for one in tensors])


def _check_version(cursor: _HeaderCursor, file: str) -> None:
    if cursor.numbers("s", len(MAGIC)) != (MAGIC,):
        raise SetupError(f"{file} is not a GGUF file; give one, or a folder that holds config.json")
    (version,) = cursor.numbers("I", 1)
    if version and not version % 2**24:
        raise SetupError(f"{file} is big-endian; only little-endian GGUF files can be read")
    if version not in _VERSIONS:
        raise UnsupportedModelError(f"{file}: unsupported GGUF version {version}")


def _tensor(cursor: _HeaderCursor, file: str) -> ListedTensor:
    (name,) = cursor.strings(1)
    shape = cursor.numbers("Q", cursor.count("I", 4, "dimensions in a tensor"))[::-1]
    (number,) = cursor.numbers("I", 1)
    (start,) = cursor.numbers("Q", 1)
    type_name = TYPE_NAMES.get(number, f"number {number}")
    if type_name not in TENSOR_TYPES:
        raise UnsupportedModelError(
            f"{file}: unsupported tensor type {type_name}, in {quoted(name)}; "
            f"the embedded engine reads {', '.join(TENSOR_TYPES)}"
        )
    if not shape or 0 in shape or shape[-1] % TENSOR_TYPES[type_name].values:
        raise ValueError(f"{quoted(name)} cannot be {type_name} with the shape {list(shape)}")
    return ListedTensor(name, shape, type_name, start)
