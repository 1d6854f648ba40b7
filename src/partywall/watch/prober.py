"""Runs the audit's probes on one replica, as two private tenants, through the gateway's port."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from yarl import URL

from partywall.audit.budget import Budget, StopError
from partywall.audit.calls import CHAT, TEXT, Account
from partywall.audit.findings import Evidence, ProbeResult
from partywall.audit.probes import PROBES
from partywall.audit.probes.partition import Partition, check_partition
from partywall.audit.session import Endpoint, RoundError, Session
from partywall.audit.survey import survey
from partywall.errors import SetupError
from partywall.gateway.directory import Directory
from partywall.runtimes.protocol import Probing
from partywall.runtimes.served import ServedModel
from partywall.store.tenants import Tenant, digest_of

PARTITION = "partition"
_UNLIMITED = 2**60
_SECONDS_FOR_A_REPLY = 1800


@dataclass(frozen=True)
class Target:
    model: ServedModel
    role: str
    replica: str | None  # None: the embedded engine


class Prober:
    def __init__(self, directory: Directory, base_url: str) -> None:
        self._directory, self._url = directory, URL(base_url)
        self._runs = 0

    async def run(
        self,
        target: Target,
        names: Sequence[str],
        *,
        brief: bool,
        share: float = 1,
        longest_rest: float = math.inf,
        replay_all: bool = False,
    ) -> AsyncGenerator[ProbeResult, None]:
        """Rests between rounds, so as to be at work for only `share` of the time."""
        working_since = time.monotonic()

        async def rest() -> None:
            nonlocal working_since
            owed = (time.monotonic() - working_since) * (1 / share - 1)
            await asyncio.sleep(min(owed, longest_rest))
            working_since = time.monotonic()

        async with self._session(target, replay_all) as session:
            session.brief, session.after_round = brief, rest
            try:
                await survey(session)
            except (SetupError, StopError) as error:
                yield ProbeResult("survey", "", summary=str(error))
                return
            for name in names:
                # The bar rises, so that the chance of a false alarm over all time is bounded.
                self._runs += 1
                session.raised_bar = math.log10(self._runs * (self._runs + 1))
                yield await _run(name, session)
                await rest()

    @asynccontextmanager
    async def _session(self, target: Target, replay_all: bool) -> AsyncIterator[Session]:
        # Imported late: a server should not wait for an HTTP client before it is ready.
        from partywall.audit.http import connect

        keys: dict[Account, str] = {"A": secrets.token_hex(24), "B": secrets.token_hex(24)}
        name, probing = target.model.name, Probing(target.role, target.replica, replay_all)
        for account, key in keys.items():
            # No tenant's name has a space.
            canary = Tenant(f"sentinel {account}", 0, secrets.token_bytes(32), 0, [name], None)
            self._directory.canaries[digest_of(key)] = canary, probing
        endpoint = Endpoint(name, target.model.runtimes[target.role].context or None, True)
        endpoint.caches_short_prompts = target.replica is None
        try:
            async with connect(
                dict.fromkeys(keys, self._url), keys, _SECONDS_FOR_A_REPLY
            ) as transport:
                yield Session(transport, endpoint, Budget(_UNLIMITED, _UNLIMITED))
        finally:
            for key in keys.values():
                del self._directory.canaries[digest_of(key)]


async def _run(name: str, session: Session) -> ProbeResult:
    result = ProbeResult(name, "")
    try:
        await (
            _partition(session, result)
            if name == PARTITION
            else PROBES[name](session, result).run()
        )
    except (RoundError, StopError) as error:
        result.summary = f"Its requests failed: {error}."
    return result


async def _partition(session: Session, result: ProbeResult) -> None:
    found = await check_partition(
        session, session.chance.choice([CHAT, TEXT]), rounds=1, primings=4
    )
    if found is Partition.SHARED:
        session.evidence.append(Evidence("counts", "One domain hit another's cache."))
    result.control_passed = found is Partition.APART
    result.verdict, result.summary = "skipped", "A could not be seen to hit its own cache."
    if session.evidence:
        result.evidence, session.evidence = session.evidence, []
        result.verdict, result.summary = "leak", result.evidence[0].summary
    elif result.control_passed:
        result.verdict, result.summary = "no_leak_found", "A hit its own cache, and B missed it."
