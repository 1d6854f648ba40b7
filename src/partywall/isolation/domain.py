"""A domain is the unit of sharing: requests reuse each other's pages only within one."""

import hmac
from dataclasses import dataclass, field

NO_OWNER = 0
PUBLIC_OWNER = 1


@dataclass(frozen=True, slots=True)
class Domain:
    tenant: str
    digest: bytes = field(repr=False)

    @property
    def owner(self) -> int:
        """The number that marks this domain's pages, which the native side checks."""
        return int.from_bytes(self.digest[:8])


# The operator's shared prompts. Every domain may read these pages, and none may add to them.
PUBLIC = Domain("", PUBLIC_OWNER.to_bytes(8))


def derive_domain(tenant: str, secret: bytes, salt: str | None) -> Domain:
    """The tenant's domain, narrowed by a salt. No salt can lead out of the tenant."""
    label = b"tenant" if salt is None else b"salt:" + salt.encode()
    digest = hmac.digest(secret, label, "sha256")
    # The top bit keeps a derived owner apart from NO_OWNER and PUBLIC_OWNER.
    return Domain(tenant, bytes([digest[0] | 0x80]) + digest[1:])
