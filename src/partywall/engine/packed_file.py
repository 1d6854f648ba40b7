"""PackedFile keeps a model's packed matrices on disk, so that its next start need not pack them.

It holds weights and nothing of any tenant. A file that is stale, cut short or damaged is written
again, so it can cost time but cannot change a reply.
"""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from partywall.engine import _native
from partywall.engine.checkpoint import cache_folder, weight_files
from partywall.engine.hashes import hash_of_files, hash_of_weights
from partywall.engine.spec import ModelSpec
from partywall.weights_modes import WeightsMode

_HASH_LENGTH = 64  # in hexadecimal
_BYTES_IN_A_PART = 2**22
_log = logging.getLogger(__name__)


class PackedFile:
    """The matrices follow three hashes: of how they were made, of their source, and of them."""

    def __init__(self, folder: Path, spec: ModelSpec, weights: WeightsMode, threads: int) -> None:
        self._folder = folder
        self._threads = threads
        files = weight_files(folder)
        name = blake3(os.fsencode(files[0].absolute())).hexdigest(16)
        self.path = cache_folder() / "packed" / f"{name}-{weights}"
        # As git does, it takes a file whose times and size are the same to be the same.
        states = [path.stat() for path in (folder / "config.json", *files)]
        changes = [(one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in states]
        origin = repr((changes, spec, weights, version("partywall")))
        self._origin = hash_of_files([Path(_native.__file__)], origin)
        self.source_hash: str | None = None  # as a receipt names it

    def read_into(self, memory: NDArray[np.uint8]) -> bool:
        """If it returns False, the memory is still zeros."""
        try:
            with self.path.open("rb") as file:
                origin, source, checksum = (file.read(_HASH_LENGTH) for _ in range(3))
                if origin != self._origin.encode():
                    return False
                if checksum == self._checksum(memory, source, read_from=file.fileno()):
                    self.source_hash = source.decode()
                    return True
        except FileNotFoundError:
            return False
        except OSError as error:
            _log.warning("cannot read %s: %s", self.path, error.strerror)
        memory[:] = 0
        return False

    def write(self, memory: NDArray[np.uint8]) -> None:
        """In place, since a reader checks all that it reads."""
        self.source_hash = hash_of_weights(self._folder)
        source = self.source_hash.encode()
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self.path.open("wb") as file:
                file.write(self._origin.encode() + source + self._checksum(memory, source))
                file.write(memory.data)
        except OSError as error:
            _log.warning("cannot keep the packed weights in %s: %s", self.path, error.strerror)
            with suppress(OSError):  # or it would leave a full disk full
                self.path.unlink()

    def _checksum(
        self, memory: NDArray[np.uint8], source: bytes, read_from: int | None = None
    ) -> bytes:
        def of_part(start: int) -> bytes:
            part = memory[start : start + _BYTES_IN_A_PART].data
            if read_from is not None:
                os.preadv(read_from, [part], 3 * _HASH_LENGTH + start)
            return blake3(part).digest()

        with ThreadPoolExecutor(self._threads) as threads:
            parts = threads.map(of_part, range(0, len(memory), _BYTES_IN_A_PART))
            return blake3(b"".join([source, *parts])).hexdigest().encode()
