"""The ledger's key, and its signatures, which are written as `PUBLIC_KEY:SIGNATURE` in hex."""

from functools import cached_property
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from partywall.store.key_files import secret_in

KEY_FILE = "ledger.key"


class LedgerKey:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def exists(self) -> bool:
        """Any use of the key makes one."""
        return (self._folder / KEY_FILE).exists()

    @cached_property
    def public(self) -> str:
        return self._private.public_key().public_bytes_raw().hex()

    def sign(self, text: bytes) -> str:
        return f"{self.public}:{self._private.sign(text).hex()}"

    @cached_property
    def _private(self) -> Ed25519PrivateKey:
        secret = secret_in(self._folder, KEY_FILE)
        return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(secret))


def signer_of(text: bytes, signature: str) -> str | None:
    """The public key, or None if the signature is wrong."""
    key, _, proof = signature.partition(":")
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(key)).verify(bytes.fromhex(proof), text)
    except (ValueError, InvalidSignature):
        return None
    return key
