"""ReplicaLease owns a gateway's claim on a llama.cpp replica, which is held in the store.

Any request leaves its prompt in a slot, so a gateway knows what the slots hold only while no other
gateway sends any. It believes that it is alone for a short time after it last checked, and a
newcomer waits for longer than that before its first request.
"""

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from partywall.errors import SetupError

_SECONDS_BETWEEN_RENEWALS = 0.5
_BELIEVED_FOR = 1.5
_NEWCOMER_WAITS = 2.0
# A gateway that cannot renew stops sending long before the others may think that it is gone.
_SENDS_FOR = 4.0
_LASTS = 8


class LeaseStore(Protocol):
    """Its methods block, and raise SetupError."""

    def renew(self, replica: str, holder: str, seconds: int) -> int:
        """Returns the number of holders, this one included."""

    def release(self, replica: str, holder: str) -> None: ...


class ReplicaLease:
    def __init__(
        self, store: LeaseStore, replica: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._store = store
        self._replica = replica
        self._clock = clock
        self._holder = secrets.token_hex(16)
        self._renewed = -math.inf
        self._may_send_from = math.inf
        self._alone = False
        self._tenure = 0

    @property
    def may_send(self) -> bool:
        return self._may_send_from <= self._clock() < self._renewed + _SENDS_FOR

    @property
    def tenure(self) -> int | None:
        """Numbers each unbroken time as the sole holder. None outside one."""
        believed = self._clock() < self._renewed + _BELIEVED_FOR
        return self._tenure if self._alone and believed else None

    def renew(self) -> None:
        began = self._clock()
        self._note(began, self._store.renew(self._replica, self._holder, _LASTS))

    def _note(self, began: float, holders: int) -> None:
        now = self._clock()
        if now >= self._renewed + _SENDS_FOR:
            self._may_send_from = now + (_NEWCOMER_WAITS if holders > 1 else 0)
        self._tenure += self.tenure is None
        self._alone = holders == 1
        self._renewed = began

    async def keep(self) -> None:
        """Until it is cancelled. Each run starts as a newcomer."""
        self._renewed = -math.inf
        try:
            while True:
                with suppress(SetupError):
                    await asyncio.to_thread(self.renew)
                await asyncio.sleep(_SECONDS_BETWEEN_RENEWALS)
        finally:
            self._may_send_from = math.inf
            self._alone = False
            with suppress(SetupError):
                await asyncio.to_thread(self._store.release, self._replica, self._holder)
