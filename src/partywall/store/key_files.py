"""Secrets that are kept in the data folder, out of reach of whoever has only the database."""

import os
import re
import secrets
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from partywall.errors import SetupError
from partywall.signing import SigningKey

LEDGER_KEY_FILE = "ledger.key"
RECEIPT_KEY_FILE = "receipt.key"


class KeyInFile:
    """A signing key that is read, or made, only when it is first used."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name

    @property
    def exists(self) -> bool:
        return (self._folder / self._name).exists()

    @property
    def public(self) -> str:
        return self.loaded.public

    def sign(self, text: bytes) -> str:
        return self.loaded.sign(text)

    @cached_property
    def loaded(self) -> SigningKey:
        return SigningKey(bytes.fromhex(secret_in(self._folder, self._name)))


def secret_in(folder: Path, name: str) -> str:
    """64 hex digits, made on first use."""
    path = folder / name
    try:
        if not path.exists():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=folder) as draft, suppress(FileExistsError):
                print(secrets.token_hex(32), file=draft, flush=True)
                os.fsync(draft.fileno())
                # A link appears whole, and fails if another process was first.
                os.link(draft.name, path)
        secret = path.read_text(errors="replace").strip()
    except OSError as error:
        raise SetupError(f"cannot use {path}: {error.strerror}") from error
    if not re.fullmatch("[0-9a-f]{64}", secret):
        raise SetupError(f"{path} should hold 64 hex digits; restore it from a backup")
    return secret
