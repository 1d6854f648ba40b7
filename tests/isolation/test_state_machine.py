"""The real scheduler, pool and kernels under any order of events, with NaN in all free memory."""

import random
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from operator import eq

import numpy as np
import pytest
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from partywall.engine.page_budget import most_side_pages
from partywall.engine.scheduler import StepError
from partywall.engine.sequence import Failure
from partywall.engine.speculation.speculator import Speculator
from partywall.isolation.domain import NO_OWNER
from partywall.isolation.layout import PAGE_TOKENS
from partywall.isolation.lease import Chunk, Lease
from partywall.isolation.memory import PageMemory
from partywall.isolation.violations import IsolationError, PoolFullError
from partywall.runtimes.embedded.shared_prompts import publish
from tests.support.engine import (
    Clock,
    Recorded,
    domain_of,
    load,
    new_pool,
    random_tokens,
    scheduler_over,
    solo,
)
from tests.support.families import FAMILIES
from tests.support.marks import briefly_only
from tests.support.tiny import write_tiny_model

NAN = 0x7E00
PAGES = 16
PUBLIC_PAGES = 1
LIFETIME = 100
LONGEST = 80 + 3 + 40
TENANTS = ["a", "b", "c"]
# Every tenant draws on the same few texts, so that a shared cache would be hit.
STEMS = [random_tokens(80, seed) for seed in range(3)]


def shared_length(one, other):
    return sum(takewhile(bool, map(eq, one, other)))


class PoisonedMemory(PageMemory):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.data[:] = NAN

    def free(self, page, owner):
        super().free(page, owner)
        assert not self.data[page].any(), "a page was not zero when its owner lost it"
        self.data[page] = NAN

    @contextmanager
    def borrow_scratch(self, size):
        assert not self.scratch.any(), "a step left something in scratch memory"
        with super().borrow_scratch(size) as scratch:
            scratch[:] = np.nan
            yield scratch


class UnreliableBackend:
    def __init__(self, model):
        self.fails = None
        self._model = model

    def run(self, memory, batch):
        if self.fails == "before writing":
            raise MemoryError
        logits = self._model.backend.run(memory, batch)
        if self.fails == "after writing":
            raise MemoryError
        return logits

    def roll_back(self, memory, window):
        self._model.backend.roll_back(memory, window)


class ErraticSpeculator(Speculator):
    """Drafts whenever a sequence is alone: the right tokens, until a mistake or the end."""

    def __init__(self, model):
        super().__init__(Clock(), model.spec.vocabulary, None)
        self._model = model
        self._replies = {}
        self._random = random.Random(0)

    def draft(self, sequence, lease):
        if sequence not in self._replies:
            self._replies[sequence] = solo(self._model, sequence)[0]
        ahead = self._replies[sequence][len(sequence.tokens) : -1][: self._random.randrange(20)]
        drafts = [token if self._random.random() < 0.8 else 7 for token in ahead]
        try:
            lease.extend(drafts)
        except PoolFullError:
            return []
        return drafts


class Engine(RuleBasedStateMachine):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.clock = Clock()
        layout = model.spec.layout
        self.pages = PAGES + layout.side_pages * PUBLIC_PAGES + most_side_pages(layout, LONGEST)
        self.pool = new_pool(model, self.pages, PoisonedMemory, LIFETIME, self.clock)
        self.live = []
        self.history = []
        publish([STEMS[0][: PUBLIC_PAGES * PAGE_TOKENS]], model, self.pool)
        self.free_pages = self.pool.memory.free_pages

    @initialize(
        step=st.integers(1, 90),
        turn=st.integers(1, 40),
        heavy=st.integers(1, 30),
        running=st.integers(1, 6),
    )
    def start(self, step, turn, heavy, running):
        self.backend = UnreliableBackend(self.model)
        self.most_running = running
        self.scheduler = scheduler_over(
            replace(self.model, backend=self.backend),
            self.pool,
            None if self.model.spec.layout.recurrent else ErraticSpeculator(self.model),
            step_tokens=step,
            turn_tokens=turn,
            heavy_tokens=heavy,
            running=running,
            scored_rows=7,
        )

    @rule(
        tenant=st.sampled_from(TENANTS),
        salt=st.sampled_from([None, "salt"]),
        stem=st.sampled_from(STEMS),
        length=st.sampled_from([1, 15, 16, 17, 33, 48, 80]),
        tail=st.lists(st.integers(0, 255), max_size=3),
        max_tokens=st.sampled_from([1, 2, 17, 40]),
        seed=st.integers(0, 1),
        echo=st.booleans(),
        choices=st.integers(1, 3),
    )
    def arrive(self, tenant, salt, stem, length, tail, max_tokens, seed, echo, choices):
        domain = domain_of(tenant, salt)
        prompt = stem[:length] + tail
        options = {"echo": True, "top_logprobs": 1} if echo else {}
        for _ in range(choices):
            sequence = Recorded(self.model, domain, prompt, max_tokens, seed, **options)
            sequence.is_probe = tenant == TENANTS[-1]
            self.scheduler.batch.add(sequence)
            self.live.append(sequence)
            self.history.append(sequence)

    @rule(steps=st.sampled_from([1, 3, 20]))
    def step(self, steps):
        for _ in range(steps):
            for output in self.scheduler.step() or []:
                assert output.failure is None
                if output.is_last:
                    self.live.remove(output.sequence)
                    self.check_response(output.sequence)

    def check_response(self, sequence):
        assert sequence.outcome == solo(self.model, sequence)
        own = [s.tokens for s in self.history if s.domain == sequence.domain and s is not sequence]
        known = [STEMS[0][: PUBLIC_PAGES * PAGE_TOKENS], *own]
        longest = max(shared_length(sequence.tokens, tokens) for tokens in known)
        assert sequence.cached_tokens <= longest, "it hit a cache that is not its own"

    @precondition(lambda self: self.live)
    @rule(which=st.integers(0, 99))
    def cancel(self, which):
        self.scheduler.batch.remove(self.live.pop(which % len(self.live)))

    @precondition(lambda self: self.live)
    @rule(when=st.sampled_from(["before writing", "after writing"]))
    def fail_mid_step(self, when):
        self.backend.fails = when
        with pytest.raises(StepError) as failure:
            self.scheduler.step()
        self.backend.fails = None
        for output in failure.value.outputs:
            assert output.failure is Failure.STEP
            self.live.remove(output.sequence)

    @rule(tenant=st.sampled_from(TENANTS), stem=st.sampled_from(STEMS))
    def refuse(self, tenant, stem):
        before = self.pool.memory.owners.copy()
        with pytest.raises(PoolFullError):
            Lease(
                self.pool, domain_of(tenant), stem + [0] * self.pages * PAGE_TOKENS, reuse=len(stem)
            )
        assert (self.pool.memory.owners == before).all()

    @rule(tenant=st.sampled_from(TENANTS))
    def purge(self, tenant):
        self.pool.purge(tenant)

    @rule(seconds=st.sampled_from([LIFETIME / 2, LIFETIME]))
    def wait(self, seconds):
        self.clock.now += seconds
        self.pool.expire()

    @rule(reserves=st.dictionaries(st.sampled_from(TENANTS), st.integers(1, 2)))
    def set_reserves(self, reserves):
        self.pool.set_reserves(reserves)

    @invariant()
    def a_forged_window_is_refused(self):
        leases = (lease for _, lease in self.scheduler.batch.running())
        if not (lease := next((one for one in leases if one.written < one.length), None)):
            return
        try:
            window = lease.window(1)
        except PoolFullError:  # for its side pages
            return
        for forged in (
            replace(window, owner=domain_of("intruder").owner),
            replace(window, incarnations=[number + 1 for number in window.incarnations]),
            # Another row of the same page: one that is unwritten, or one that is written already.
            replace(window, start=window.start ^ 1),
        ):
            with pytest.raises(IsolationError):
                self.model.backend.run(self.pool.memory, [Chunk(forged, 1)])

    @invariant()
    def no_page_is_lost(self):
        memory = self.pool.memory
        held = sum(self.pool.accounts.held().values())
        assert held == np.count_nonzero(memory.owners != NO_OWNER) == self.pages - memory.free_pages
        assert (memory.data[memory.owners == NO_OWNER] == NAN).all(), "a free page was written"

    @invariant()
    def the_batch_keeps_to_its_size(self):
        assert len(list(self.scheduler.batch.running())) <= self.most_running

    @rule()
    def run_dry(self):
        for _ in range(200 * len(self.live)):
            if self.live:
                self.step(1)
        assert not self.live, "a request starved"
        assert self.scheduler.idle
        self.wait(LIFETIME)
        assert self.pool.memory.free_pages == self.free_pages


def play(model, examples, request):
    phases = [Phase.generate] if request.config.getoption("maxfail") else list(Phase)
    options = settings(
        max_examples=examples,
        stateful_step_count=40,
        database=None,
        phases=phases,
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(seed(2026)(lambda: Engine(model)), settings=options)


def test_every_response_equals_its_solo_run(tiny_model, long, request):
    play(tiny_model, 5000 if long else 100, request)


@pytest.mark.parametrize("family", briefly_only(["gemma4", "qwen3.5-moe"], of=FAMILIES))
def test_so_it_does_with_every_kind_of_state(tmp_path, family, long, request):
    model = load(write_tiny_model(tmp_path, **FAMILIES[family]), threads=1)
    play(model, 300 if long else 15, request)


def test_so_it_does_with_a_cache_in_integers(tmp_path, long, request):
    model = load(write_tiny_model(tmp_path, **FAMILIES["gemma3"]), None, 1, "q4")
    play(model, 300 if long else 15, request)
