"""The real request pipeline around one deployment, with no socket, and an API made for tests.

Findings are only collected, so a faulty deployment goes on serving and can be studied.
"""

import asyncio
import json
import tempfile
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from starlette.requests import ClientDisconnect, Request

from partywall.gateway.apis.api_adapter import CompletionEndpoint
from partywall.gateway.apis.completion_body import Body
from partywall.gateway.apis.renderer import ResponseRenderer, new_id
from partywall.gateway.body_reader import BodyReader
from partywall.gateway.budgets import Budgets
from partywall.gateway.exchange import Exchange
from partywall.gateway.meter import Meter
from partywall.gateway.pipeline import RequestPipeline
from partywall.gateway.quotas import Quotas
from partywall.gateway.recorder import Recorder
from partywall.gateway.reply_checks import ReplyChecks
from partywall.gateway.routing import Catalog
from partywall.gateway.tenant_cache import TenantCache
from partywall.lifecycle.served_model import ServedModel
from partywall.runtimes.events import Delta, join_by_choice
from partywall.store.store import open_store
from partywall.supervisor import Supervisor

_CALLS = {}


class _Call:
    """One request, as the ASGI server would carry it."""

    def __init__(self, generation, leave_after, leave_at_first_delta=False):
        self.generation = generation
        self.leave_at_first_delta = leave_at_first_delta
        self.id = new_id("")
        self.rendered = []
        self.sent = []
        self.left = asyncio.Event()
        self._leave_after = leave_after
        self._unread = [{"type": "http.request", "body": json.dumps({"call": self.id}).encode()}]

    async def receive(self):
        if self._unread:
            return self._unread.pop()
        await self.left.wait()
        return {"type": "http.disconnect"}

    async def send(self, message):
        self.sent.append(message)
        if self._leave_after and len(self.rendered) >= self._leave_after:
            self.left.set()
            await asyncio.sleep(0.001)


class _CallBody(Body):
    call: str

    def generation(self):
        return _CALLS[self.call].generation


class _Recording(ResponseRenderer):
    def whole(self, choices, usage):
        _CALLS[self.id].rendered += choices
        return {}

    def chunks(self, delta):
        _CALLS[self.id].rendered.append(delta)
        return [{}]

    def last_chunks(self, usage):
        return []

    def error_chunk(self, error):
        return {"error": error.code}

    claims_in = None


def _watched(generate):
    async def events(job):
        async with aclosing(generate(job)) as sound:
            async for event in sound:
                if isinstance(event, Delta) and _CALLS[job.id].leave_at_first_delta:
                    _CALLS[job.id].left.set()
                yield event

    return events


class Harness:
    def __init__(self, deployment, store, tenants):
        deployment.runtime.generate = _watched(deployment.runtime.generate)
        self.store = store
        self.findings = []
        self.model = ServedModel(deployment.model, [deployment])
        self._keys = {name: store.tenants.add(name, **one).secret for name, one in tenants.items()}
        catalog = Catalog({deployment.model: self.model}, {})
        recorder = Recorder(store.new_journal(), "test")
        self.pipeline = RequestPipeline(
            tenants=TenantCache(store.tenants, lambda snapshot: None),
            bodies=BodyReader(60),
            catalog=catalog,
            recorder=recorder,
            quotas=Quotas(store.allowances, "test"),
            budgets=Budgets(store.usage, 0.8, lambda *_: None),
            checks=ReplyChecks(catalog, recorder, self.findings.append),
            meter=Meter(),
            receipt_key=store.receipt_key.loaded,
        )
        self.results = self.pipeline.checks.results[deployment]

    async def ask(self, tenant, generation, leave_after=None, leave_in=None, **when):
        """Returns what was rendered, by choice. `.last_sent` has its ASGI messages."""
        call = _Call(generation, leave_after, **when)
        self.last_sent = call.sent
        self.hang_up = call.left.set
        if leave_in:
            asyncio.get_running_loop().call_later(leave_in, call.left.set)
        scope = {"type": "http", "headers": [], "path_params": {"model": self.model.name}}
        exchange = Exchange(Request(scope, call.receive), call.send, call.id, self._keys[tenant])
        _CALLS[call.id] = call
        try:
            with suppress(ClientDisconnect):
                endpoint = CompletionEndpoint("", "", _CallBody, _Recording)
                await self.pipeline.handle(endpoint, exchange)
        finally:
            del _CALLS[call.id]
        return join_by_choice(call.rendered)

    async def leave_in_mid_run(self, tenant, generation):
        """At the first token of a reply that would fill the context, even if that is held."""
        endless = replace(generation.sampling, max_tokens=None, ignore_eos=True)
        await self.ask(tenant, replace(generation, sampling=endless), leave_at_first_delta=True)

    async def checks_done(self):
        while not self.pipeline.checks.idle:  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@asynccontextmanager
async def pipeline_around(deployment, tenants):
    """`tenants` has each one's settings, by name."""
    tasks = Supervisor()
    with tempfile.TemporaryDirectory() as folder, open_store(Path(folder)) as store:
        harness = Harness(deployment, store, tenants)
        harness.tasks = tasks
        async with deployment.runtime.running(tasks, harness.findings.append):
            tasks.start("ledger", harness.pipeline.recorder.keep_writing)
            try:
                yield harness
            finally:
                await harness.pipeline.checks.stop()
                await tasks.stop()
