"""Hashes of a model's files, as receipts name them."""

from collections.abc import Iterable
from pathlib import Path

from blake3 import blake3

from partywall.engine.checkpoint import weight_files
from partywall.errors import SetupError

_BYTES_PER_READ = 2**20


def hash_of_weights(folder: Path) -> str:
    return hash_of_files([folder / "config.json", *weight_files(folder)])


def hash_of_files(paths: Iterable[Path], text: str = "") -> str:
    state = blake3()
    for path in paths:
        try:
            with path.open("rb") as file:
                while data := file.read(_BYTES_PER_READ):
                    state.update(data)
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from error
    return state.update(text.encode()).hexdigest()
