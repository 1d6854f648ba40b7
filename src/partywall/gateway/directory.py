"""Directory owns the gateway's copy of the tenants and keys, and turns a key into a tenant.

A copy that is not known to be current is never used: it is refreshed, or the request is refused.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from partywall.errors import RequestError
from partywall.runtimes.protocol import Probing
from partywall.store.database import StoreError
from partywall.store.tenants import Snapshot, Tenant, Tenants, digest_of

_SECONDS_BETWEEN_POLLS = 0.4
_SECONDS_TRUSTED = 0.8
_SECONDS_TO_WAIT = 2.0
_log = logging.getLogger(__name__)


class Directory:
    def __init__(self, tenants: Tenants, on_change: Callable[[Snapshot], object]) -> None:
        # The sentinel's tenants, by their keys' digests. They exist only in memory.
        self.canaries: dict[bytes, tuple[Tenant, Probing]] = {}
        self._tenants = tenants
        self._on_change = on_change
        self._snapshot = Snapshot(-1, {}, {})
        self._confirmed = self._attempted = -_SECONDS_TRUSTED
        self._refreshing: asyncio.Task[None] | None = None
        # Its own thread, so that keys are checked however busy the others are.
        self._thread = ThreadPoolExecutor(1)

    async def authenticate(self, authorization: str | None) -> tuple[Tenant, Probing | None]:
        scheme, _, key = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer" or not key:
            raise _unauthorized("No API key was given. Send it as `Authorization: Bearer pw_...`.")
        digest = digest_of(key.strip())
        if digest in self.canaries:
            return self.canaries[digest]
        # An unknown key may have been made a moment ago.
        known = digest in self._snapshot.tenant_by_digest
        if not await self.is_current(within=_SECONDS_TRUSTED if known else 0):
            raise RequestError(
                "Keys cannot be checked at the moment.", status=503, code="store_unavailable"
            )
        if (tenant := self._snapshot.tenant_by_digest.get(digest)) is None:
            raise _unauthorized("This API key is not valid.")
        return tenant, None

    async def is_current(self, within: float = _SECONDS_TRUSTED) -> bool:
        """Whether the copy was right at most this many seconds ago, after a refresh if need be."""
        since = time.monotonic() - within
        if self._confirmed < since:
            # A database that hangs is as good as gone.
            with suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_TO_WAIT):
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
        try:
            snapshot = await asyncio.wrap_future(self._thread.submit(self._read_if_changed))
        except StoreError as error:
            if self._attempted == self._confirmed:
                _log.error("requests are refused until this is mended: %s", error)
        else:
            self._confirmed = began
            if snapshot is not None:
                self._snapshot = snapshot
                self._on_change(snapshot)
        self._attempted = began

    def _read_if_changed(self) -> Snapshot | None:
        changed = self._tenants.revision() != self._snapshot.revision
        return self._tenants.snapshot() if changed else None


def _unauthorized(message: str) -> RequestError:
    return RequestError(message, status=401, code="invalid_api_key")
