"""TenantCache owns the gateway's copy of the tenants and keys, and turns a key into a tenant.

A copy that is not known to be current is never used: it is refreshed, or the request is refused.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

from starlette.types import Scope

from partywall.errors import RequestError
from partywall.gateway.exchange import AUTHENTICATED
from partywall.patience import patience
from partywall.runtimes.job import ProbeRoute
from partywall.store.credential_store import Credential
from partywall.store.database import StoreError
from partywall.store.key_store import Key, digest_of
from partywall.store.tenant_store import Snapshot, Tenant, TenantStore
from partywall.times import timestamp

_SECONDS_BETWEEN_POLLS = 0.4
_SECONDS_TRUSTED = 0.8
_SECONDS_TO_WAIT = 2.0
_SECONDS_BETWEEN_NOTED_USES = 60
_log = logging.getLogger(__name__)


class Caller(NamedTuple):
    tenant: Tenant
    probe: ProbeRoute | None = None  # only for the sentinel's own tenants
    key: Key | None = None  # for all others

    @property
    def key_id(self) -> str:
        return self.key.id if self.key else ""

    def may_use(self, model: str) -> bool:
        models = self.key.models if self.key else None
        return self.tenant.may_use(model) and (models is None or model in models)

    def require_good_standing(self) -> None:
        if self.tenant.suspended:
            message = f"The account {self.tenant.name} is suspended. Ask the operator why."
            raise RequestError(message, status=403, code="account_suspended")


class TenantCache:
    def __init__(self, tenants: TenantStore, on_change: Callable[[Snapshot], object]) -> None:
        self._probes: dict[bytes, Caller] = {}  # by their keys' digests
        self._tenants = tenants
        self.unwritten_uses: dict[str, int] = {}  # times, by a key's id
        self._noted_uses: dict[str, int] = {}
        self._on_change = on_change
        self._snapshot = Snapshot(-1, {}, {})
        self._confirmed = -_SECONDS_TRUSTED
        self._attempted = -_SECONDS_TRUSTED
        self._refreshing: asyncio.Task[None] | None = None
        # Its own thread, so that keys are checked however busy the others are.
        self._thread = ThreadPoolExecutor(1)

    @property
    def tenants(self) -> Mapping[str, Tenant]:
        """For display: it may be out of date."""
        return self._snapshot.tenants

    async def authenticate(self, key: str | None, scope: Scope) -> Caller:
        """Raises RequestError. If the path names an account, that must be the key's tenant."""
        if not key:
            raise _unauthorized("No API key was given. Send it as `Authorization: Bearer pw_...`.")
        digest = digest_of(key)
        caller = self._probes.get(digest) or await self._caller_with(digest)
        scope[AUTHENTICATED] = caller
        if scope["path_params"].get("account") not in (None, caller.tenant.name):
            # The same words whether or not that account exists.
            message = (
                f"This key is for the account {caller.tenant.name}, and the path names another."
            )
            raise RequestError(message, status=403, code="wrong_account")
        return caller

    @contextmanager
    def accepting(self, key: str, probe: Caller) -> Iterator[None]:
        """Lets in one of the sentinel's tenants, which exist only in this gateway's memory."""
        self._probes[digest_of(key)] = probe
        try:
            yield
        finally:
            del self._probes[digest_of(key)]

    async def credential_with(self, key: str) -> Credential | None:
        """For the admin port. Raises RequestError if that cannot be known."""
        digest = digest_of(key)
        await self.require_current(_SECONDS_TRUSTED if digest in self._snapshot.credentials else 0)
        return self._snapshot.credentials.get(digest)

    async def credential_by_id(self, identity: str) -> Credential | None:
        """The same, for a session."""
        await self.require_current()
        return next((c for c in self._snapshot.credentials.values() if c.id == identity), None)

    def has_signed_out(self, session: str) -> bool:
        """While the store is away, as far as is known."""
        return session in self._snapshot.signed_out

    async def _caller_with(self, digest: bytes) -> Caller:
        # An unknown key may have been made a moment ago.
        await self.require_current(_SECONDS_TRUSTED if digest in self._snapshot.keys else 0)
        if (key := self._snapshot.keys.get(digest)) is None:
            raise _unauthorized("This API key is not valid.")
        if key.has_expired:
            raise _unauthorized(f"This API key expired at {timestamp(key.expires_at)}.")
        now = int(time.time())
        if now >= self._noted_uses.get(key.id, 0) + _SECONDS_BETWEEN_NOTED_USES:
            self._noted_uses[key.id] = now
            self.unwritten_uses[key.id] = now
        return Caller(self._snapshot.tenants[key.tenant], key=key)

    async def require_current(self, within: float = _SECONDS_TRUSTED) -> None:
        if not await self.is_current(within):
            message = "Keys cannot be checked at the moment."
            raise RequestError(message, status=503, code="store_unavailable")

    async def is_current(self, within: float = _SECONDS_TRUSTED) -> bool:
        """Whether the copy was right at most this many seconds ago, after a refresh if need be."""
        since = time.monotonic() - within
        if self._confirmed < since:
            # A database that hangs is as good as gone.
            with suppress(TimeoutError):
                async with patience(_SECONDS_TO_WAIT):
                    # One attempt answers everyone who was waiting before it began.
                    while self._attempted < since:
                        if self._refreshing is None or self._refreshing.done():
                            self._refreshing = asyncio.create_task(self._refresh())
                        await asyncio.shield(self._refreshing)
        return self._confirmed >= since

    async def keep_current(self) -> None:
        while True:
            await self.is_current(within=0)
            await asyncio.sleep(_SECONDS_BETWEEN_POLLS)

    async def _refresh(self) -> None:
        began = time.monotonic()
        loop = asyncio.get_running_loop()
        try:
            read = self._tenants.snapshot_after
            snapshot = await loop.run_in_executor(self._thread, read, self._snapshot)
        except StoreError as error:
            if self._attempted == self._confirmed:
                _log.error("requests are refused until this is mended: %s", error)
        else:
            if snapshot is not None:
                # First, so that a change which could not be obeyed is tried again.
                self._on_change(snapshot)
                self._snapshot = snapshot
            self._confirmed = began
        self._attempted = began


def _unauthorized(message: str) -> RequestError:
    return RequestError(message, status=401, code="invalid_api_key")
