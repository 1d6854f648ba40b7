"""RequestPipeline takes a request for a completion, in any API, from its key to its last byte.

`handle` is the whole path. Whatever happens to a job (success, an error, or a caller who leaves),
it becomes one Outcome, and `_settle` is the one place where that is charged and recorded.
"""

from asyncio import CancelledError
from contextlib import aclosing
from dataclasses import dataclass, replace

from starlette.requests import ClientDisconnect

from partywall.errors import RequestError
from partywall.gateway.apis.api_adapter import CompletionEndpoint
from partywall.gateway.body_reader import BodyReader
from partywall.gateway.exchange import Exchange
from partywall.gateway.meter import Meter
from partywall.gateway.outcome import NOT_STARTED, Outcome, Transcript
from partywall.gateway.quotas import Quotas
from partywall.gateway.recorder import PendingEntry, Recorder
from partywall.gateway.reply_checks import ReplyChecks
from partywall.gateway.response_writer import ResponseWriter
from partywall.gateway.routing import Catalog
from partywall.gateway.tenant_cache import Caller, TenantCache
from partywall.runtimes.events import Delta
from partywall.runtimes.job import CheckTime, Job


@dataclass(frozen=True)
class RequestPipeline:
    tenants: TenantCache
    bodies: BodyReader
    catalog: Catalog
    recorder: Recorder
    quotas: Quotas
    checks: ReplyChecks
    meter: Meter

    async def handle(self, endpoint: CompletionEndpoint, exchange: Exchange) -> None:
        """Raises RequestError if the answer is an error, and no other byte has been sent."""
        # 1. Authenticate.
        caller = await self.tenants.authenticate(exchange.key, exchange.account)
        with self.bodies.counting(caller) as count_bytes:
            try:
                # 2. Parse, in the API's own terms.
                body, generation = await self.bodies.parse(endpoint, exchange, caller, count_bytes)
                # 3. Route: choose the deployment, the domain and the check. The job is now fixed.
                job = self.catalog.route(exchange, caller, body, generation)
                job = replace(job, check=self.checks.when_to_check(job))
            except (RequestError, ClientDisconnect):
                await self.recorder.record_refusal(exchange.request_id, caller).wait()
                raise
            # 4. Record the request. The ledger is written while the engine works.
            entry = self.recorder.record_request(job)
            renderer = endpoint.renderer(job.id, body, generation)
            writer = ResponseWriter(renderer, exchange, hold=job.check is CheckTime.BEFORE_SENDING)
            outcome = NOT_STARTED
            try:
                # 5. Admit, within the tenant's quotas.
                async with exchange.until_disconnect():
                    await self.quotas.admit(caller.tenant, job)
                # 6. Run, and stream what may be streamed.
                outcome = await self._run(job, exchange, entry, writer)
                # 7. Verify: now if the reply is held, or else in the background.
                await self.checks.verify(job, outcome)
                await self._require_clear_to_send(job, entry)
            except (Exception, CancelledError) as error:
                outcome = outcome.ended_by(error)
            # 8. Settle. Every job gets here, exactly once.
            await self._settle(caller, job, outcome)
            # 9. Render the rest of the reply, or its error.
            await writer.finish(await self._fit_to_send(job, entry, outcome))

    async def _run(
        self, job: Job, exchange: Exchange, entry: PendingEntry, writer: ResponseWriter
    ) -> Outcome:
        """Returns however the run ends, since what was generated until then still counts."""
        transcript = Transcript(keeps_reply=not writer.is_live or job.check is not CheckTime.NEVER)
        runtime = self.catalog.deployment_of(job).runtime
        try:
            async with exchange.until_disconnect(), aclosing(runtime.generate(job)) as events:
                async for event in events:
                    transcript.add(event)
                    if isinstance(event, Delta):
                        await self._require_clear_to_send(job, entry)
                        await writer.write(event)
        except (Exception, CancelledError) as error:
            return transcript.outcome().ended_by(error)
        return transcript.outcome()

    async def _require_clear_to_send(self, job: Job, entry: PendingEntry) -> None:
        """Nothing goes out before its request is in the ledger, or after a quarantine."""
        await entry.wait()
        if not job.probe:
            self.catalog.models[job.model].require_active(job.role)

    async def _fit_to_send(self, job: Job, entry: PendingEntry, outcome: Outcome) -> Outcome:
        """Settling can take a while. A quarantine in that time withholds even what was charged."""
        try:
            await self._require_clear_to_send(job, entry)
        except RequestError as error:
            return outcome.ended_by(error)
        return outcome

    async def _settle(self, caller: Caller, job: Job, outcome: Outcome) -> None:
        if job.probe:  # the sentinel is no customer
            return
        self.recorder.record_outcome(job, outcome)
        self.meter.charge(job, outcome)
        await self.quotas.settle(caller.tenant, job, outcome)
