"""RequestPipeline takes a request for a completion, in any API, from its key to its last byte.

`handle` is the whole path. Whatever happens to a job (success, an error, or a caller who leaves),
it becomes one Outcome, and `_settle` is the one place where that is charged and recorded.
"""

from asyncio import CancelledError, wait
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial

from starlette.requests import ClientDisconnect

from partywall.errors import RequestError
from partywall.gateway import footprint
from partywall.gateway.apis.api_adapter import CompletionEndpoint
from partywall.gateway.body_reader import BodyReader
from partywall.gateway.budgets import Budgets
from partywall.gateway.exchange import Exchange
from partywall.gateway.meter import Meter
from partywall.gateway.outcome import NOT_STARTED, Outcome, Transcript
from partywall.gateway.quotas import Quotas
from partywall.gateway.recorder import Recorder
from partywall.gateway.reply_checks import ReplyChecks
from partywall.gateway.response_writer import ResponseWriter
from partywall.gateway.routing import Catalog
from partywall.gateway.tenant_cache import Caller, TenantCache
from partywall.receipts import ReceiptSigner
from partywall.runtimes.events import Delta, PromptCounted, SentTo, Usage
from partywall.runtimes.in_flight import Take
from partywall.runtimes.job import CheckTime, Job
from partywall.runtimes.tenant_executor import TenantExecutor
from partywall.signing import SigningKey

_BEFORE_AN_ENGINE_SEES_IT = (SentTo, PromptCounted)
_SECONDS_A_REPLY_WAITS = 5
_SHARE_FOR_WRITING = 0.2  # of a core, for a tenant's large responses
_BYTES_TAKEN_AT_ONCE = 4096  # rather than for every token


@dataclass(frozen=True)
class RequestPipeline:
    tenants: TenantCache
    bodies: BodyReader
    catalog: Catalog
    recorder: Recorder
    quotas: Quotas
    budgets: Budgets
    checks: ReplyChecks
    meter: Meter
    receipt_key: SigningKey
    writing: TenantExecutor = field(default_factory=lambda: TenantExecutor(_SHARE_FOR_WRITING))

    async def handle(self, endpoint: CompletionEndpoint, exchange: Exchange) -> None:
        """Raises RequestError if the answer is an error, and no other byte has been sent."""
        # 1. Authenticate.
        caller = await self.tenants.authenticate(exchange.key, exchange.request.scope)
        caller.require_good_standing()
        with self.bodies.counting(caller) as take_memory:
            try:
                # 2. Parse, in the API's own terms.
                endpoint = self._as_its_model_has_it(endpoint, exchange, caller)
                body, generation, sha256, ignored = await self.bodies.parse(
                    endpoint, exchange, caller, take_memory
                )
                if ignored:
                    exchange.pass_over(ignored)
                # 3. Route: choose the deployment, the domain and the check. The job is now fixed.
                job = self.catalog.route(exchange, caller, body, generation)
                job = self.checks.with_its_check(job)
            except (RequestError, ClientDisconnect):
                if not caller.probe:
                    await self.recorder.record_refusal(
                        exchange.request_id, caller.tenant, caller.key_id
                    )
                raise
            renderer = endpoint.renderer(job.id, body, generation)
            signer = self._signer(endpoint, job, sha256)
            in_its_turn = partial(self.writing.run, job.tenant)
            writer = ResponseWriter(renderer, exchange, signer, in_its_turn, is_live=job.is_live)
            outcome = NOT_STARTED
            self.meter.in_flight[job.model] += not job.probe
            try:
                with self.checks.room_for(job):
                    # 4. Admit, record and run. What may be streamed is sent as it comes.
                    outcome = await self._run(caller, job, exchange, writer, take_memory)
                    # 5. Verify: now if the reply is held, or else in the background.
                    await self.checks.verify(job, outcome)
            except (Exception, CancelledError) as error:
                outcome = outcome.ended_by(error)
            # 6. Settle. Every job gets here, exactly once.
            try:
                outcome = await self._settle(caller, job, self._unless_quarantined(job, outcome))
                # 7. Render and sign the rest of the reply, or render its error.
                await writer.finish(outcome)
            finally:
                writer.close()
                if not job.probe:  # it is only for display, so the reply goes first
                    self._show(caller, job, outcome, exchange)

    def _as_its_model_has_it(
        self, endpoint: CompletionEndpoint, exchange: Exchange, caller: Caller
    ) -> CompletionEndpoint:
        if not endpoint.variants:
            return endpoint
        (card,) = self.catalog.cards(caller, exchange.request.path_params["model"])
        return next((variant for has_it, variant in endpoint.variants if has_it(card)), endpoint)

    def _signer(self, endpoint: CompletionEndpoint, job: Job, sha256: str) -> ReceiptSigner:
        facts = {"id": job.id, "tenant": job.tenant, "key_id": job.key_id, "model": job.model}
        facts |= {"api": endpoint.name} if endpoint.name else {}
        return ReceiptSigner(self.receipt_key, facts | {"request_sha256": sha256})

    def _show(self, caller: Caller, job: Job, outcome: Outcome, exchange: Exchange) -> None:
        self.meter.in_flight[job.model] -= 1
        self.meter.count(caller.tenant, job, outcome, exchange.arrived)
        exchange.note(
            model=job.model,
            outcome=outcome.ending,
            error=outcome.error and outcome.error.code,
            prompt_tokens=outcome.usage.prompt_tokens,
            completion_tokens=outcome.usage.completion_tokens,
        )

    async def _run(
        self, caller: Caller, job: Job, exchange: Exchange, writer: ResponseWriter, take: Take
    ) -> Outcome:
        """Returns however the run ends, since what was generated until then still counts."""
        transcript = Transcript(is_live=job.is_live, is_checked=job.check is not CheckTime.NEVER)
        model = self.catalog.models[job.model]
        untaken = 0
        runtime = model.deployments[job.role].runtime
        try:
            with model.until_quarantined(job), exchange.until_disconnect():
                async with aclosing(runtime.generate(job)) as events:
                    await self.budgets.admit(caller.tenant, job)
                    await self.quotas.admit(caller.tenant, job, exchange.headers)
                    async for event in events:
                        # The runtime goes no further until its event has been taken.
                        if isinstance(event, _BEFORE_AN_ENGINE_SEES_IT) and not job.probe:
                            await self.recorder.record_request(caller.tenant, job, runtime.builds)
                            await self.tenants.require_current()
                        model.require_active_for(job)
                        transcript.add(event)
                        if isinstance(event, Delta):
                            untaken += footprint.of_delta(event)
                            if untaken >= _BYTES_TAKEN_AT_ONCE:
                                take(untaken)
                                untaken = 0
                            await writer.write(event)
        except (Exception, CancelledError) as error:
            return transcript.outcome().ended_by(error)
        return transcript.outcome()

    def _unless_quarantined(self, job: Job, outcome: Outcome) -> Outcome:
        """Verifying and settling take a while. A quarantine in that time withholds the reply."""
        try:
            if outcome.ending == "finished":
                self.catalog.models[job.model].require_active_for(job)
        except RequestError as error:
            return outcome.ended_by(error)
        return outcome

    async def _settle(self, caller: Caller, job: Job, outcome: Outcome) -> Outcome:
        """Returns what the caller gets, since a finished reply may yet be withheld."""
        if job.probe:  # the sentinel is no customer
            return outcome
        tenant = caller.tenant
        self.budgets.settle(tenant, job, outcome.billable)
        released = self.quotas.settle(tenant, job, outcome)
        final = outcome
        try:
            with suppress(CancelledError):  # a shutdown cuts only the waiting
                if not self.recorder.has_recorded(job):
                    await self.recorder.record_refusal(job.id, tenant, job.key_id, outcome.error)
                else:
                    await self.recorder.record_outcome(tenant, job, outcome)
                if released and outcome.ending == "finished":
                    # Otherwise the caller's next request could reach another gateway while this
                    # one still counts as running, and be refused.
                    await wait([released], timeout=_SECONDS_A_REPLY_WAITS)
        except RequestError as error:
            final = outcome.ended_by(error)
        final = self._unless_quarantined(job, final)
        if outcome.ending == "finished" and final.error:
            refund = Usage() if final.billable.total_tokens else outcome.billable
            self.recorder.record_withheld(tenant, job, refund)
        return final
