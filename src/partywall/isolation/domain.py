"""A domain is the unit of sharing: requests reuse each other's pages only within one."""

import hmac
import secrets
from dataclasses import dataclass, field

NO_OWNER = 0
PUBLIC_OWNER = 1


@dataclass(frozen=True, slots=True)
class Domain:
    tenant: str
    digest: bytes = field(repr=False)
    keeps: bool = True  # False: its pages are wiped as soon as its request ends
    era: bytes = field(default=b"", repr=False)  # a purge ends it, for all of a tenant's domains

    @property
    def owner(self) -> int:
        """The number that marks this domain's pages, which the native side checks."""
        return int.from_bytes(self.digest[:8])


# The operator's shared prompts. Every domain may read these pages, and none may add to them.
PUBLIC = Domain("", PUBLIC_OWNER.to_bytes(8))


def derive_domain(tenant: str, secret: bytes, salt: str | None, user: str | None = None) -> Domain:
    """The tenant's domain, narrowed by an end user and a salt. Neither can lead out of it."""
    if user is not None:
        secret = hmac.digest(secret, b"user:" + user.encode(), "sha256")
    label = b"tenant" if salt is None else b"salt:" + salt.encode()
    digest = hmac.digest(secret, label, "sha256")
    # The top bit keeps a derived owner apart from NO_OWNER and PUBLIC_OWNER.
    return Domain(tenant, bytes([digest[0] | 0x80]) + digest[1:])


def era_of(secret: bytes) -> bytes:
    return hmac.digest(secret, b"era", "sha256")[:16]


def passing_domain(tenant: str) -> Domain:
    """For one request, which finds nothing of any other's and leaves nothing."""
    return Domain(tenant, derive_domain(tenant, secrets.token_bytes(32), None).digest, keeps=False)
