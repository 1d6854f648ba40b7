"""SharedAdmission has one gateway run a replica's admission, and gives its result to all.

A result stands for one run of the engine, at one URL, under the same settings. A refusal is shared
too, for as long as it would be before the next try. A test that could not finish is not.
"""

import asyncio
import hashlib
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Protocol

from partywall.errors import SetupError
from partywall.json_values import Json
from partywall.runtimes.upstream.admission import Findings, UnprovenError
from partywall.runtimes.upstream.engines.engine_adapter import RefusalError
from partywall.supervisor import cancel_and_wait

SECONDS_AFTER_A_REFUSAL = 120
# This is how long the others wait for a gateway that has died during its test.
_SECONDS_FOR_A_CLAIM = 15
_SECONDS_BETWEEN_RENEWALS = 3
_SECONDS_BETWEEN_LOOKS = 0.5

Test = Callable[[], Awaitable[Findings]]


class AdmissionStore(Protocol):
    """Its methods block, and raise SetupError. store/admissions.py describes them."""

    def claim(
        self, replica: str, run: str, attempt: str, seconds: float, stale: str | None
    ) -> tuple[str, Json | None]: ...

    def extend(self, attempt: str, seconds: float | None, result: Json | None = None) -> None: ...


class SharedAdmission:
    def __init__(self, store: AdmissionStore | None) -> None:
        """With no store, each test is this gateway's own."""
        self._store = store
        self._latest: str | None = None
        self._stale: str | None = None

    def distrust(self) -> None:
        """The latest findings no longer hold, although the engine has not restarted."""
        self._stale = self._latest

    async def findings(self, subject: object, run: list[str | None], test: Test) -> Findings:
        """`run` has each engine's identity. Raises what `test` does, or another's RefusalError."""
        if (store := self._store) is None:
            return await test()
        # Another release may test other things.
        replica = _digest(subject, version("partywall"), list(Findings.model_fields))
        attempt = secrets.token_hex(16)
        # With no identity, only a test that ends while we watch the engine is surely of this run.
        is_this_run = None not in run
        while True:
            claim = (replica, _digest(run), attempt, _SECONDS_FOR_A_CLAIM, self._stale)
            try:
                standing, result = await asyncio.to_thread(store.claim, *claim)
            except SetupError:
                raise UnprovenError("the database cannot be used") from None
            if standing == attempt:
                self._latest = attempt
                return await _test_for_all(store, attempt, test)
            if result is None:
                is_this_run = True
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            elif not is_this_run:
                self._stale = standing
                is_this_run = True
            elif "refusal" in result:
                raise RefusalError(result["refusal"])
            else:
                self._latest = standing
                return Findings.model_validate(result)


async def _test_for_all(store: AdmissionStore, attempt: str, test: Test) -> Findings:
    async def extend(seconds: float | None, result: Json | None = None) -> None:
        with suppress(SetupError):  # at worst, another gateway tests it again
            await asyncio.to_thread(store.extend, attempt, seconds, result)

    async def keep_the_claim() -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_RENEWALS)
            await extend(_SECONDS_FOR_A_CLAIM)

    renewing = asyncio.create_task(keep_the_claim())
    ending: tuple[float | None, Json | None] = (0, None)
    try:
        findings = await test()
        findings.gateway = f"{socket.gethostname()}, process {os.getpid()}"
        ending = (None, findings.model_dump())
        return findings
    except UnprovenError:
        raise
    except RefusalError as error:
        ending = (SECONDS_AFTER_A_REFUSAL, {"refusal": str(error)})
        raise
    finally:
        await cancel_and_wait(renewing)
        await extend(*ending)


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()
