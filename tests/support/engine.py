"""Drives the engine directly, with no server."""

import hashlib
import random
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from harness.models import folder_of
from harness.partywall import SHARES_THE_CORES
from partywall.engine.cpu_backend import CpuBackend
from partywall.engine.detokenizer import Detokenizer
from partywall.engine.families import read_model_spec
from partywall.engine.host import choose_kernels
from partywall.engine.model_runner import ModelRunner
from partywall.engine.packing import for_mode
from partywall.engine.page_budget import most_pages
from partywall.engine.running_batch import RunningBatch
from partywall.engine.sampler import Sampler
from partywall.engine.sampling_params import SamplingParams
from partywall.engine.scheduler import Scheduler, SchedulerConfig
from partywall.engine.sequence import Sequence, Vocabulary
from partywall.engine.weight_loader import with_stored_head
from partywall.isolation.domain import derive_domain
from partywall.isolation.layout import pages_for
from partywall.isolation.lease import Chunk, Lease
from partywall.isolation.memory import PageMemory
from partywall.isolation.pool import PagePool

ROOT = Path(__file__).parents[2]
_NO_TEXT = Vocabulary(lambda token: b"", frozenset())


@dataclass(frozen=True)
class RunnerWithKernels(ModelRunner):
    kernels: object


def load(folder, isa=None, threads=2, weights="bf16"):
    spec = for_mode(with_stored_head(folder, read_model_spec(folder)), weights)
    kernels = choose_kernels(isa)
    return RunnerWithKernels(spec, CpuBackend(folder, spec, kernels, threads, weights), kernels)


def load_real(isa=None, weights="bf16"):
    return load(folder_of(), isa, 1 if SHARES_THE_CORES else 2, weights)


def with_backend(model, run):
    return replace(model, backend=SimpleNamespace(run=run))


def domain_of(tenant, salt=None):
    return derive_domain(tenant, f"secret of {tenant}".encode(), salt)


def random_tokens(count, seed, vocabulary=256):
    return random.Random(seed).choices(range(3, vocabulary), k=count)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def new_pool(model, pages, memory=PageMemory, lifetime=600, clock=None):
    return PagePool(memory(pages, model.spec.layout), lifetime, clock or Clock())


def scheduler_over(model, pool, speculator=None, **limits):
    config = SchedulerConfig(**limits)
    return Scheduler(model, RunningBatch(pool, config.running, speculator), config)


def new_scheduler(model, pages, clock=None, **limits):
    return scheduler_over(model, new_pool(model, pages, clock=clock), **limits)


def write(model, pool, lease, count=None, rows=0):
    window = lease.window(count or lease.length - lease.written)
    logits = model.backend.run(pool.memory, [Chunk(window, rows)])
    lease.commit()
    return logits


def all_logits(model, tokens, chunk=512):
    """A row for every position, in fresh memory."""
    pool = new_pool(model, pages_for(len(tokens)) * (1 + model.spec.layout.side_pages))
    lease = Lease(pool, domain_of("alone"), tokens, reuse=0)
    counts = [min(chunk, len(tokens) - start) for start in range(0, len(tokens), chunk)]
    return np.concatenate([write(model, pool, lease, count, rows=count) for count in counts])


def digest_of(logits):
    return hashlib.sha256(logits.astype("<f4").tobytes()).hexdigest()


class Recorded(Sequence):
    """Keeps a digest of every row of logits that it is given."""

    def __init__(self, model, domain, prompt, max_tokens, seed=0, **options):
        self.recipe = (prompt, max_tokens, seed, options)
        options = SamplingParams(**options)
        sampler = Sampler(model.kernels, options, seed, 0)
        super().__init__(domain, prompt, max_tokens, options, sampler, _NO_TEXT, Detokenizer(()))
        self.digests = []

    def absorb_rows(self, rows):
        self.digests += map(digest_of, rows)
        return super().absorb_rows(rows)

    @property
    def outcome(self):
        return self.tokens, self.digests


def drain(scheduler):
    """Steps until nothing is left, and returns each step's updates."""
    steps = []
    while not scheduler.idle:
        steps.append(scheduler.step() or [])
        assert len(steps) < 10_000, "the scheduler makes no progress"
    return steps


def run(scheduler, *sequences):
    scheduler.batch.add(*sequences)
    return drain(scheduler)


def solo(model, sequence):
    """The outcome of the same request on an empty engine."""
    prompt, max_tokens, seed, options = sequence.recipe
    twin = Recorded(model, domain_of("alone"), prompt, max_tokens, seed, **options)
    run(new_scheduler(model, most_pages(model.spec.layout, len(prompt) + max_tokens)), twin)
    return twin.outcome
