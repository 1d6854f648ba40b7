"""Who is calling the admin port. Each role may do all that those before it may.

The data folder has a key for each role, which works even while the database is away.
"""

import base64
import hmac
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol


class AdminRole(IntEnum):
    METRICS = 1  # only scrapes
    VIEWER = 2  # changes nothing
    ADMIN = 3

    @property
    def key_file(self) -> str:
        return f"{self.name.lower()}.key"


class ConsoleSession(NamedTuple):
    id: str
    expires: int
    proof: str  # which each change must carry


@dataclass(frozen=True)
class Operator:
    name: str  # a credential's, or a key file's
    role: AdminRole
    key: str = field(repr=False)
    is_by_password: bool  # which a browser would also send for another site
    holder: str  # a credential's id, or a key file's name
    session: ConsoleSession | None = None


class Named(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def role(self) -> str: ...


@dataclass(frozen=True)
class Operators:
    key_files: Mapping[AdminRole, str] = field(repr=False)
    credential_with: Callable[[str], Awaitable[Named | None]]

    async def identify(self, authorization: str) -> Operator | None:
        """A key may come as a password or as a bearer token."""
        scheme, _, given = authorization.encode().partition(b" ")
        if is_by_password := scheme.lower() == b"basic":
            with suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        return await self.with_key(given.strip().decode(errors="replace"), is_by_password)

    async def with_key(self, key: str, is_by_password: bool = False) -> Operator | None:
        for role in AdminRole:
            if hmac.compare_digest(key.encode(), self.key_files[role].encode()):
                return Operator(role.key_file, role, key, is_by_password, role.key_file)
        if key and (named := await self.credential_with(key)):
            role = AdminRole[named.role.upper()]
            return Operator(named.name, role, key, is_by_password, named.id)
        return None


def role_needed(method: str, path: str) -> AdminRole:
    if method not in ("GET", "HEAD"):
        return AdminRole.ADMIN
    return AdminRole.METRICS if path == "/metrics" else AdminRole.VIEWER
