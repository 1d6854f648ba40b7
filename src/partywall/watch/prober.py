"""Prober runs the audit's probes on one engine, as two private tenants, through the API port.

So a probe takes the same path as a customer's request, and sees a fault anywhere along it.
"""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager

from yarl import URL

from partywall.audit.budget import Budget, StopError
from partywall.audit.calls import Account, Call, Reply, Transport
from partywall.audit.encoders import ENCODER_PROBES
from partywall.audit.encoders.encoder_calls import survey_an_encoder
from partywall.audit.probes import PROBES_BY_NAME
from partywall.audit.results import ProbeResult
from partywall.audit.session import Endpoint, RoundError, Session
from partywall.audit.survey import survey
from partywall.errors import SetupError
from partywall.gateway.reply_checks import ReplyChecks
from partywall.gateway.tenant_cache import Caller, TenantCache
from partywall.lifecycle.deployment import Target
from partywall.runtimes.events import Shape
from partywall.runtimes.job import ProbeRoute
from partywall.store.model_store import SAME_SHAPE
from partywall.store.tenant_store import Tenant
from partywall.watch.own_probes import PARTITION, probe_at_a_shape, probe_the_partition

_UNLIMITED = 2**60
_SECONDS_FOR_A_REPLY = 1800
# For an encoder, which has no cache of its own to hit, and recites nothing.
_STAND_INS = {PARTITION: "crosstalk", "residue": "influence", "response-cache": "shared-cache"}


def probes_for(target: Target, names: Sequence[str]) -> Sequence[str]:
    """Those that look for the same faults in this engine."""
    if target.deployment.task == "generate":
        return names
    own = dict.fromkeys(_STAND_INS.get(name, name) for name in names)
    return [name for name in own if name in ENCODER_PROBES or name == SAME_SHAPE]


class _TransportTo:
    """Ends a probe once its engine is gone. Its successor's replies would pass for a leak."""

    def __init__(self, target: Target, inner: Transport) -> None:
        self._target = target
        self._inner = inner

    async def send(self, call: Call) -> Reply:
        self._require_the_engine()
        reply = await self._inner.send(call)
        self._require_the_engine()
        return reply

    def _require_the_engine(self) -> None:
        if self._target.is_gone:
            raise StopError("its engine was removed or replaced")


class _PacedTransport:
    """Is at work for only a share of the time, and waits while the engine is away."""

    def __init__(self, inner: Transport, target: Target, share: float, longest_rest: float) -> None:
        self._inner = inner
        self._target = target
        self._share = share
        self._longest_rest = longest_rest
        self._working_since = time.monotonic()

    async def send(self, call: Call) -> Reply:
        while not (self._target.is_serving or self._target.is_gone):
            await asyncio.sleep(0.5)
            self._working_since += 0.5
        return await self._inner.send(call)

    async def rest(self) -> None:
        owed = (time.monotonic() - self._working_since) * (1 / self._share - 1)
        await asyncio.sleep(min(owed, self._longest_rest))
        self._working_since = time.monotonic()


class Prober:
    def __init__(
        self, tenants: TenantCache, checks: ReplyChecks, base_url: str, headers: Mapping[str, str]
    ) -> None:
        self._tenants = tenants
        self._checks = checks
        self._url = URL(base_url)
        self._headers = headers
        self._runs = 0

    async def run_in_a_lane(
        self,
        target: Target,
        names: Sequence[str],
        *,
        brief: bool,
        share: float,
        longest_rest: float,
    ) -> AsyncGenerator[ProbeResult, None]:
        """Rests between rounds, so as to be at work for only `share` of the time."""
        async with self._connected(target, verify_all=False) as connection:
            transport = _PacedTransport(connection, target, share, longest_rest)
            session = _session_with(target, transport, brief=brief)
            session.after_round = transport.rest
            if failure := await _survey(session):
                yield failure
                return
            for name in probes_for(target, names):
                # Test number n gets 1 / (n (n + 1)) of the allowed chance of a false alarm.
                # These add up to 1, so the chance stays bounded for as long as the gateway runs.
                self._runs += 1
                yield await _run(name, session, math.log10(self._runs * (self._runs + 1)))
                await transport.rest()

    async def run_once(
        self, target: Target, names: Sequence[str], *, brief: bool, shape: Shape | None = None
    ) -> AsyncGenerator[ProbeResult, None]:
        """With no rests. Every reply to a probe has been verified before its result is yielded."""
        async with self._connected(target, verify_all=True) as transport:
            session = _session_with(target, transport, brief=brief)
            if failure := await _survey(session):
                yield failure
                return
            for name in probes_for(target, names):
                result = await _run(name, session, shape=shape)
                await self._checks.catch_up(target.deployment)
                yield result

    @asynccontextmanager
    async def _connected(self, target: Target, *, verify_all: bool) -> AsyncIterator[Transport]:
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
            async with connect(urls, keys, _SECONDS_FOR_A_REPLY, self._headers) as transport:
                yield _TransportTo(target, transport)


def _session_with(target: Target, transport: Transport, *, brief: bool) -> Session:
    endpoint = Endpoint(
        target.deployment.model,
        target.deployment.runtime.status().context or None,
        context_was_given=True,
        caches_short_prompts=target.replica is None,
        cache_block=target.cache_block,
        task=target.deployment.task,
        is_exact=target.replica is None,
    )
    return Session(transport, endpoint, Budget(_UNLIMITED, _UNLIMITED), brief=brief)


async def _survey(session: Session) -> ProbeResult | None:
    """Returns a result only if it failed."""
    try:
        await (survey if session.endpoint.task == "generate" else survey_an_encoder)(session)
    except (RoundError, SetupError, StopError) as error:
        return ProbeResult("survey", "", summary=str(error))
    return None


async def _run(
    name: str, session: Session, extra_threshold: float = 0, shape: Shape | None = None
) -> ProbeResult:
    result = ProbeResult(name, "")
    try:
        if shape:
            return await probe_at_a_shape(session, shape)
        if name == PARTITION:
            return await probe_the_partition(session)
        probes = PROBES_BY_NAME if session.endpoint.task == "generate" else ENCODER_PROBES
        await probes[name](session, result, extra_threshold).run()
    except (RoundError, StopError) as error:
        result.summary = f"Its requests failed: {error}."
    return result
