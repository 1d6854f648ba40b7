"""A window's keys and values, and recurrent state, are owned, bounded and wiped like pages."""

from dataclasses import replace

import numpy as np
import pytest

from partywall.engine.page_budget import (
    CHECKPOINT_INTERVAL,
    most_pages,
    most_side_pages,
    pages_for_a_reserved_page,
)
from partywall.isolation.domain import PUBLIC
from partywall.isolation.layout import pages_for
from partywall.isolation.lease import Chunk, Lease
from partywall.isolation.violations import IsolationError, PoolFullError
from partywall.runtimes.embedded.shared_prompts import count_pages, publish
from tests.support.engine import (
    Clock,
    Recorded,
    digest_of,
    domain_of,
    load,
    new_pool,
    new_scheduler,
    random_tokens,
    run,
    solo,
    write,
)
from tests.support.families import FAMILIES
from tests.support.tiny import write_tiny_model

A, B = map(domain_of, "ab")
TEXT = random_tokens(2100, 0)
KINDS = {"window": "gemma3", "recurrent": "qwen3.5"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        kind: load(write_tiny_model(tmp_path_factory.mktemp(kind), **FAMILIES[name]), threads=1)
        for kind, name in KINDS.items()
    }


@pytest.fixture(params=KINDS)
def model(models, request):
    return models[request.param]


def room_for(model, tokens):
    return pages_for(tokens) * (1 + model.spec.layout.side_pages)


@pytest.fixture
def pool(model):
    return new_pool(model, room_for(model, 200))


def next_window(model, pool, domain, length=40):
    lease = Lease(pool, domain, TEXT[: length + 1], reuse=0)
    write(model, pool, lease, length)
    return lease.window(1)


def refused(model, pool, window, words):
    before = pool.memory.data.copy()
    with pytest.raises(IsolationError, match=words):
        model.backend.run(pool.memory, [Chunk(window, 1)])
    return (pool.memory.data == before).all()


def cached(scheduler, model, prompt, domain=A, max_tokens=1):
    run(scheduler, sequence := Recorded(model, domain, prompt, max_tokens))
    assert sequence.outcome == solo(model, sequence)
    return sequence.cached_tokens


def test_another_domains_side_pages_are_refused(model, pool):
    theirs, ours = (next_window(model, pool, domain) for domain in (A, B))
    assert refused(model, pool, replace(ours, side_pages=theirs.side_pages), "another domain")


def test_side_pages_that_were_never_written_are_refused(model, pool):
    fresh = Lease(pool, A, TEXT[:41], reuse=0).window(41)
    ours = next_window(model, pool, A)
    forged = replace(ours, side_pages=ours.side_pages | {2: fresh.side_pages[2]})
    assert refused(model, pool, forged, "written length")


def test_freed_side_pages_are_refused(model, pool):
    ours = next_window(model, pool, A)
    pool.memory.incarnations[ours.side_pages[2][-1][0]] += 1
    assert refused(model, pool, ours, "released")


@pytest.mark.parametrize("change", ["none", "not the last", "too few", "beyond", "no such page"])
def test_a_step_without_all_its_side_pages_is_refused(model, pool, change):
    ours = next_window(model, pool, A)
    last = ours.side_pages[2]
    forged = {
        "none": {},
        "not the last": {i: pages for i, pages in ours.side_pages.items() if i != 2},
        "too few": ours.side_pages | {2: last[1:]},
        "beyond": ours.side_pages | {3: last},
        "no such page": ours.side_pages | {2: [(2**40, 0), *last[1:]]},
    }[change]
    assert refused(model, pool, replace(ours, side_pages=forged), "bounds")


def test_a_step_from_a_page_border_needs_the_side_pages_before_it(model, pool):
    ours = next_window(model, pool, A, 48)
    assert refused(model, pool, replace(ours, side_pages={3: ours.side_pages[3]}), "bounds")


def test_two_sequences_cannot_write_to_one_side_page(model, pool):
    one, other = (next_window(model, pool, A) for _ in range(2))
    batch = [Chunk(one, 1), Chunk(replace(other, side_pages=one.side_pages), 1)]
    with pytest.raises(IsolationError, match="two writers"):
        model.backend.run(pool.memory, batch)


def test_a_new_sequence_reads_nothing_of_what_its_memory_held(model):
    """Even one token long, which real engines have taken for a step of decoding."""
    digests = set()
    for left_over in (0, 0x3C00, 0x7E00):
        pool = new_pool(model, room_for(model, 16))
        pool.memory.data[:] = left_over
        lease = Lease(pool, A, TEXT[:3], reuse=0)
        digests.add(digest_of(np.concatenate([write(model, pool, lease, 1, 1) for _ in range(3)])))
    assert len(digests) == 1


@pytest.mark.parametrize("ending", ["purge", "expiry"])
def test_they_are_wiped_with_their_pages(model, ending):
    scheduler = new_scheduler(model, room_for(model, 200), clock := Clock())
    cached(scheduler, model, TEXT[:100], max_tokens=30)
    pool = scheduler.pool
    assert pool.accounts.held()["a"] > pages_for(130)
    clock.now = 601
    pool.purge("a") if ending == "purge" else pool.expire()
    assert (pool.memory.data.any(), pool.accounts.held()) == (False, {})


def test_only_the_same_domain_hits(model):
    scheduler = new_scheduler(model, room_for(model, 400))
    assert [cached(scheduler, model, TEXT[:100], domain) for domain in (A, B, A)] == [0, 0, 96]


def test_a_lease_that_does_not_fit_takes_nothing(model):
    pool = new_pool(model, 3)
    with pytest.raises(PoolFullError):
        Lease(pool, A, TEXT[:40], reuse=0, side_room=1)
    lease = Lease(pool, A, TEXT[:40], reuse=0)
    with pytest.raises(PoolFullError):
        lease.prepare(1)
    assert pool.accounts.held() == {"a": 3}


def test_a_long_sequence_holds_few_side_pages(model):
    layout = model.spec.layout
    assert most_side_pages(layout, 2100) < layout.side_pages * pages_for(2100) / 5
    scheduler = new_scheduler(model, most_pages(layout, 2100))
    scheduler.batch.add(Recorded(model, A, TEXT[:2060], 40))
    held = []
    while scheduler.step() is not None:
        held.append(scheduler.pool.accounts.leased_beyond_reserve("a"))
    assert held[-1] == 0
    assert max(held[-30:]) <= pages_for(2100) + layout.side_pages * (pages_for(layout.lookback) + 1)


def test_a_hit_stops_where_the_side_pages_are_gone(model):
    scheduler = new_scheduler(model, room_for(model, 400))
    cached(scheduler, model, TEXT[:60])
    cached(scheduler, model, TEXT[:110])
    pool = scheduler.pool
    sides = [page for page in pool.accounts.idle_pages("a") if isinstance(page.edge[1], int)]
    pool._evict(sides[-1])
    assert cached(scheduler, model, TEXT[:110]) == (48 if model.spec.layout.recurrent else 80)


def test_a_window_hits_any_prefix(models):
    model = models["window"]
    scheduler = new_scheduler(model, room_for(model, 400))
    cached(scheduler, model, TEXT[:200])
    assert cached(scheduler, model, TEXT[:100] + TEXT[:9]) == 96


def test_recurrent_state_is_checkpointed_where_prompts_part(models):
    model = models["recurrent"]
    scheduler = new_scheduler(model, room_for(model, 400))
    prompts = [TEXT[:100] + random_tokens(60, seed) for seed in (1, 2, 3)]
    assert [cached(scheduler, model, prompt) for prompt in prompts] == [0, 0, 96]


def test_the_next_turn_hits_though_its_template_drops_the_last_opening(model):
    scheduler = new_scheduler(model, room_for(model, 400))
    cached(scheduler, model, TEXT[:99], max_tokens=20)
    assert cached(scheduler, model, TEXT[:95] + TEXT[:30]) == 80


def test_a_long_prompt_is_checkpointed_along_the_way(models):
    model = models["recurrent"]
    scheduler = new_scheduler(model, room_for(model, 600))
    cached(scheduler, model, TEXT[:1100])
    assert cached(scheduler, model, TEXT[:1060] + TEXT[:9]) == CHECKPOINT_INTERVAL


def test_where_a_step_ends_never_shows_in_a_hit(models):
    """Other tenants' load decides that."""
    model = models["recurrent"]
    hits = set()
    for step_tokens in (5, 16, 48, 288):
        scheduler = new_scheduler(model, room_for(model, 400), step_tokens=step_tokens)
        cached(scheduler, model, TEXT[:150], max_tokens=45)
        sides = [p for p in scheduler.pool.accounts.idle_pages("a") if p.edge[1] == 0]
        hits.add((len(sides), cached(scheduler, model, TEXT[:120] + TEXT[:9])))
    assert hits == {(3, 0)}


def test_no_side_page_of_a_shared_prompt_is_ever_idle(model):
    """Its time in the cache would then tell one tenant of another's requests."""
    prefixes = [TEXT[:304], TEXT[:96] + TEXT[:32]]
    scheduler = new_scheduler(model, room_for(model, 900))
    accounts = scheduler.pool.accounts
    publish(prefixes, model, scheduler.pool)
    assert accounts.held() == {PUBLIC.tenant: count_pages(prefixes, model.spec.layout)}
    assert [cached(scheduler, model, [*prefixes[0], 9], domain) for domain in (A, B)] == [304, 304]
    assert accounts.idle_pages(PUBLIC.tenant) == []


def test_a_reserve_keeps_a_conversation_through_a_flood(model):
    reserve = pages_for(1024) * pages_for_a_reserved_page(model.spec.layout)
    scheduler = new_scheduler(model, reserve + most_pages(model.spec.layout, 100))
    scheduler.pool.set_reserves({"a": reserve})
    run(scheduler, first := Recorded(model, A, TEXT[:970], 40))
    run(scheduler, *(Recorded(model, B, random_tokens(90, seed), 2) for seed in range(9)))
    run(scheduler, second := Recorded(model, A, [*first.tokens, 5], 1))
    assert second.cached_tokens == 1008
