"""Ed25519 signatures, written as `PUBLIC_KEY:SIGNATURE` in hex.

They are libsodium's, which signs in two thirds of OpenSSL's time. Each request pays for a few.
"""

import re

from nacl.bindings import crypto_sign, crypto_sign_BYTES, crypto_sign_seed_keypair
from nacl.exceptions import CryptoError
from nacl.signing import VerifyKey


class SigningKey:
    def __init__(self, seed: bytes) -> None:
        public, self._secret = crypto_sign_seed_keypair(seed)
        self.public = public.hex()

    def sign(self, text: bytes) -> str:
        return f"{self.public}:{crypto_sign(text, self._secret)[:crypto_sign_BYTES].hex()}"


def public_keys_in(text: str) -> list[str]:
    return re.findall(r"\b[0-9a-f]{64}\b", text.lower())


def signer_of(text: bytes, signature: str) -> str | None:
    """The public key, or None if the signature is wrong."""
    key, _, proof = signature.partition(":")
    try:
        verifier = VerifyKey(bytes.fromhex(key))
        raw = bytes.fromhex(proof)
        verifier.verify(text, raw)
    except (ValueError, CryptoError):
        return None
    # Hex has other spellings, and a change to any of them is a change all the same.
    return key if signature == f"{bytes(verifier).hex()}:{raw.hex()}" else None
