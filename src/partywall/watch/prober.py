"""Prober runs the audit's probes on one engine, as two private tenants, through the API port.

So a probe takes the same path as a customer's request, and sees a fault anywhere along it.
"""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager

from yarl import URL

from partywall.audit.budget import Budget, StopError
from partywall.audit.calls import CHAT, TEXT, Account, Transport
from partywall.audit.probes import PROBES_BY_NAME
from partywall.audit.probes.partition import Partition, check_partition
from partywall.audit.results import Evidence, ProbeResult
from partywall.audit.session import Endpoint, RoundError, Session
from partywall.audit.survey import survey
from partywall.errors import SetupError
from partywall.gateway.reply_checks import ReplyChecks
from partywall.gateway.tenant_cache import Caller, TenantCache
from partywall.lifecycle.deployment import Target
from partywall.runtimes.job import ProbeRoute
from partywall.store.tenant_store import Tenant

PARTITION = "partition"
_UNLIMITED = 2**60
_SECONDS_FOR_A_REPLY = 1800


class Prober:
    def __init__(self, tenants: TenantCache, checks: ReplyChecks, base_url: str) -> None:
        self._tenants = tenants
        self._checks = checks
        self._url = URL(base_url)
        self._runs = 0

    async def run(
        self,
        target: Target,
        names: Sequence[str],
        *,
        brief: bool,
        share: float = 1,
        longest_rest: float = math.inf,
        verify_all: bool = False,
    ) -> AsyncGenerator[ProbeResult, None]:
        """Rests between rounds, so as to be at work for only `share` of the time.

        With `verify_all`, every reply to a probe has been verified before its result is yielded.
        """
        working_since = time.monotonic()

        async def rest() -> None:
            nonlocal working_since
            owed = (time.monotonic() - working_since) * (1 / share - 1)
            await asyncio.sleep(min(owed, longest_rest))
            working_since = time.monotonic()

        deployment = target.deployment
        endpoint = Endpoint(
            deployment.model,
            deployment.runtime.status().context or None,
            context_was_given=True,
            caches_short_prompts=target.replica is None,
        )
        async with self._connected(target, verify_all) as transport:
            budget = Budget(_UNLIMITED, _UNLIMITED)
            session = Session(transport, endpoint, budget, brief=brief, after_round=rest)
            try:
                await survey(session)
            except (SetupError, StopError) as error:
                yield ProbeResult("survey", "", summary=str(error))
                return
            for name in names:
                # Test number n gets 1 / (n (n + 1)) of the allowed chance of a false alarm.
                # These add up to 1, so the chance stays bounded for as long as the gateway runs.
                self._runs += 1
                result = await _run(name, session, math.log10(self._runs * (self._runs + 1)))
                if verify_all:
                    await self._checks.catch_up(deployment)
                yield result
                await rest()

    @asynccontextmanager
    async def _connected(self, target: Target, verify_all: bool) -> AsyncIterator[Transport]:
        # Imported late: a server should not wait for an HTTP client before it is ready.
        from partywall.audit.http import connect

        keys: dict[Account, str] = {"A": secrets.token_hex(24), "B": secrets.token_hex(24)}
        route = ProbeRoute(target.deployment.role, target.replica, verify_all)
        with ExitStack() as accepted:
            for account, key in keys.items():
                tenant = Tenant(
                    name=f"sentinel {account}",  # no customer's name has a space
                    created=0,
                    cache_secret=secrets.token_bytes(32),
                    cache_reserve=0,
                    models=[target.deployment.model],
                    contact=None,
                )
                accepted.enter_context(self._tenants.accepting(key, Caller(tenant, route)))
            urls = dict.fromkeys(keys, self._url)
            async with connect(urls, keys, _SECONDS_FOR_A_REPLY) as transport:
                yield transport


async def _run(name: str, session: Session, extra_threshold: float) -> ProbeResult:
    result = ProbeResult(name, "")
    try:
        if name == PARTITION:
            return await _check_the_partition(session)
        await PROBES_BY_NAME[name](session, result, extra_threshold).run()
    except (RoundError, StopError) as error:
        result.summary = f"Its requests failed: {error}."
    return result


async def _check_the_partition(session: Session) -> ProbeResult:
    route = session.chance.choice([CHAT, TEXT])
    found = await check_partition(session, route, rounds=1, primings=4)
    evidence = session.take_evidence()
    if found is Partition.SHARED:
        evidence.append(Evidence("counts", "One domain hit another's cache."))
    apart = found is Partition.APART
    if evidence:
        return ProbeResult(PARTITION, "", "leak", evidence[0].summary, apart, evidence=evidence)
    if apart:
        summary = "A hit its own cache, and B missed it."
        return ProbeResult(PARTITION, "", "no_leak_found", summary, control_passed=True)
    return ProbeResult(PARTITION, "", "skipped", "A could not be seen to hit its own cache.")
