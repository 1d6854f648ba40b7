"""Drives the engine directly, with no server."""

import hashlib
import random
from pathlib import Path

import numpy as np

from partywall.engine.architecture import read_architecture
from partywall.engine.host import choose_kernels
from partywall.engine.model import Model, Work
from partywall.engine.options import Options
from partywall.engine.sampler import Sampler
from partywall.engine.scheduler import Limits, Scheduler
from partywall.engine.sequence import Sequence, Vocabulary
from partywall.engine.text import TextStream
from partywall.isolation.domain import derive_domain
from partywall.isolation.lease import Lease
from partywall.isolation.memory import PageMemory, pages_for
from partywall.isolation.pool import PagePool

ROOT = Path(__file__).parents[2]
_NO_TEXT = Vocabulary(lambda token: b"", frozenset())


def load(folder, isa=None, threads=2, weights="bf16"):
    return Model(folder, read_architecture(folder), choose_kernels(isa), threads, weights)


def domain_of(tenant, salt=None):
    return derive_domain(tenant, f"secret of {tenant}".encode(), salt)


def random_tokens(count, seed, vocabulary=256):
    return random.Random(seed).choices(range(3, vocabulary), k=count)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def new_pool(model, pages, memory=PageMemory, lifetime=600, clock=None):
    return PagePool(memory(pages, model.halves_per_page), lifetime, clock or Clock())


def new_scheduler(model, pages, **limits):
    return Scheduler(model, new_pool(model, pages), Limits(**limits))


def write(model, pool, lease, count=None, rows=0):
    window = lease.window(count or lease.length - lease.written)
    logits = model.step(pool.memory, [Work(window, rows)])
    lease.commit()
    return logits


def all_logits(model, tokens, chunk=512):
    """A row for every position, in fresh memory."""
    pool = new_pool(model, pages_for(len(tokens)))
    lease = Lease(pool, domain_of("alone"), tokens, reuse=0)
    counts = [min(chunk, len(tokens) - start) for start in range(0, len(tokens), chunk)]
    return np.concatenate([write(model, pool, lease, count, rows=count) for count in counts])


def digest_of(logits):
    return hashlib.sha256(logits.astype("<f4").tobytes()).hexdigest()


class Recorded(Sequence):
    """Keeps a digest of every row of logits that it is given."""

    def __init__(self, model, domain, prompt, max_tokens, seed=0, **options):
        self.recipe = (prompt, max_tokens, seed, options)
        options = Options(**options)
        sampler = Sampler(model.kernels, options, seed, 0)
        super().__init__(domain, prompt, max_tokens, options, sampler, _NO_TEXT, TextStream(()))
        self.digests = []

    def absorb(self, rows):
        self.digests += map(digest_of, rows)
        return super().absorb(rows)

    @property
    def outcome(self):
        return self.tokens, self.digests


def drain(scheduler):
    """Steps until nothing is left, and returns each step's updates."""
    steps = []
    while not scheduler.idle:
        steps.append(scheduler.step())
        assert len(steps) < 10_000, "the scheduler makes no progress"
    return steps


def run(scheduler, *sequences):
    scheduler.roster.add(*sequences)
    return drain(scheduler)


def solo(model, sequence):
    """The outcome of the same request on an empty engine."""
    prompt, max_tokens, seed, options = sequence.recipe
    twin = Recorded(model, domain_of("alone"), prompt, max_tokens, seed, **options)
    run(new_scheduler(model, pages_for(len(prompt) + max_tokens)), twin)
    return twin.outcome
