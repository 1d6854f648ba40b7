"""The admin port's three keys. Each role may do all that those before it may."""

import base64
import hmac
from collections.abc import Mapping
from contextlib import suppress
from enum import IntEnum


class AdminRole(IntEnum):
    METRICS = 1  # only scrapes
    VIEWER = 2  # changes nothing
    ADMIN = 3

    @property
    def key_file(self) -> str:
        return f"{self.name.lower()}.key"


def role_in(authorization: str, keys: Mapping[AdminRole, str]) -> AdminRole | None:
    """A key may come as a password or as a bearer token."""
    scheme, _, given = authorization.encode().partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            given = base64.b64decode(given).partition(b":")[2]
    roles = [role for role, key in keys.items() if hmac.compare_digest(given.strip(), key.encode())]
    return min(roles, default=None)


def role_needed(method: str, path: str) -> AdminRole:
    if method not in ("GET", "HEAD"):
        return AdminRole.ADMIN
    return AdminRole.METRICS if path == "/metrics" else AdminRole.VIEWER
