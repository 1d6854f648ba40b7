"""EncoderRuntime serves an embedded encoder. It has no cache, so nothing outlives a job."""

import time
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version

from partywall.engine.pooling.encoder_tokenizer import EncoderInput
from partywall.errors import RequestError
from partywall.runtimes.embedded.encoder_batcher import EncoderBatcher, EncoderWork
from partywall.runtimes.embedded.encoder_loading import LoadedEncoder
from partywall.runtimes.embedded.encoder_steps import (
    count_input_tokens,
    digest_of,
    encoder_deltas,
    encoder_inputs,
)
from partywall.runtimes.events import Delta, Events, PromptCounted, Usage
from partywall.runtimes.in_flight import InFlight
from partywall.runtimes.job import Job
from partywall.runtimes.pooling_limits import MOST_INPUTS_PER_TENANT
from partywall.runtimes.protocol import CachePolicy, Health, OnViolation, RuntimeStatus, build_name
from partywall.runtimes.tenant_executor import TenantExecutor
from partywall.supervisor import Supervisor, cancel_and_wait

_SHARE_OF_A_CORE = 0.2


class EncoderRuntime:
    def __init__(self, name: str, loaded: LoadedEncoder) -> None:
        self.health: Health = "starting"
        self.loaded = loaded
        model = loaded.provenance
        self.builds = [build_name(version("partywall"), model["hashes"], model["weights"])]
        self._name = name
        self._batcher = EncoderBatcher(loaded.model)
        self._in_flight = InFlight(MOST_INPUTS_PER_TENANT, "inputs")
        self._executor = TenantExecutor(_SHARE_OF_A_CORE)

    @asynccontextmanager
    async def running(self, tasks: Supervisor, on_violation: OnViolation) -> AsyncIterator[None]:
        batches = tasks.start(f"batches of {self._name}", self._batcher.keep_running)
        self.health = "serving"
        try:
            yield
        finally:
            self.health = "refused"
            await cancel_and_wait(batches)

    async def generate(self, job: Job) -> Events:
        with self._in_flight.counting(job.tenant, job.generation.choice_count):
            inputs = await self.tokenize(job)
            tokens = count_input_tokens(inputs)
            yield PromptCounted(tokens)
            queued = time.monotonic()
            work = EncoderWork(job.tenant, inputs)
            deltas = await self.run(job, work)
        for delta in deltas:
            yield delta
        receipt = self.loaded.provenance | {"digest": digest_of(deltas)}
        yield Usage(tokens, receipt=receipt, seconds_queued=work.began - queued)

    async def tokenize(self, job: Job) -> list[EncoderInput]:
        """On the tenant's own thread."""
        tokenize = partial(encoder_inputs, self.loaded, job.generation)
        return await self._executor.run(job.tenant, tokenize)

    async def run(
        self, job: Job, work: EncoderWork, *, in_the_background: bool = False
    ) -> list[Delta]:
        params = job.generation.pooling
        assert params is not None
        if self.health != "serving":
            message = "This model has stopped serving."
            raise RequestError(message, status=503, code="model_unavailable")
        work.mode = params.mode
        rows = await self._batcher.run(work, in_the_background=in_the_background)
        return encoder_deltas(self.loaded, params, rows)

    def status(self) -> RuntimeStatus:
        context = self.loaded.context
        return RuntimeStatus("embedded", self.health, context, None, (), "exact", self.builds)

    def hold_back(self, replicas: Collection[str]) -> None:
        """It has none."""

    def drain(self, engines: Collection[str]) -> None:
        """It has none."""

    def set_tenants(self, tenants: Mapping[str, CachePolicy]) -> None:
        """It caches nothing."""

    def wipe(self) -> None:
        """The scratch is wiped after every batch."""
        self._batcher.fail_everything()
