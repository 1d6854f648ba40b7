"""A model's GGUF files on disk: one, or the several parts of a split."""

import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from partywall.engine.gguf.file_header import (
    GgufHeader,
    ListedTensor,
    damaged,
    parse_header,
    quoted,
)
from partywall.engine.gguf.typed_metadata import GgufMetadata
from partywall.errors import SetupError

PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})\.gguf$")
_BYTES_PER_READ = 2**20


class GgufFiles(NamedTuple):
    """The first part's metadata, and the tensors of every part."""

    paths: list[Path]
    metadata: GgufMetadata
    tensors: dict[str, tuple[Path, ListedTensor]]


def names_of_parts(first: str) -> list[str]:
    if not (found := PART.search(first)):
        return [first]
    stem = first[: found.start()]
    if int(found[1]) != 1:
        raise SetupError(f"{first} is a later part; give {stem}-00001-of-{found[2]}.gguf")
    later = range(2, int(found[2]) + 1)
    return [first, *(f"{stem}-{number:05}-of-{found[2]}.gguf" for number in later)]


def open_gguf(first: Path) -> GgufFiles:
    paths = [Path(name) for name in names_of_parts(str(first))]
    headers = [_header_of(path) for path in paths]
    tensors: dict[str, tuple[Path, ListedTensor]] = {}
    for index, (path, header) in enumerate(zip(paths, headers, strict=True)):
        stated = GgufMetadata(str(path), header.metadata)
        number = stated.get("split.no", int, 0)
        count = stated.get("split.count", int, 1) or 1  # merging a split leaves a zero
        if (number, count) != (index, len(paths)):
            raise SetupError(
                f"{path} is part {number + 1} of {count}, "
                f"so its name must end in -{number + 1:05}-of-{count:05}.gguf"
            )
        for tensor in header.tensors:
            if tensor.name in tensors:
                raise damaged(path, f"{quoted(tensor.name)} is there twice")
            tensors[tensor.name] = (path, tensor)
    return GgufFiles(paths, GgufMetadata(str(first), headers[0].metadata), tensors)


def _header_of(path: Path) -> GgufHeader:
    try:
        size = path.stat().st_size
        if not path.is_file():  # a pipe would never answer
            raise SetupError(f"{path} is not a plain file")
        with path.open("rb") as file:
            header = parse_header(iter(partial(file.read, _BYTES_PER_READ), b""), str(path))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
    for tensor in header.tensors:
        if tensor.start + tensor.size > size:
            raise damaged(path, f"it ends before {quoted(tensor.name)} does")
    return header
