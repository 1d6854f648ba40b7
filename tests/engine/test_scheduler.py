import queue
from dataclasses import replace

import numpy as np

from partywall.engine.engine_core import EngineCore
from partywall.engine.sequence import Failure
from partywall.isolation.lease import Chunk
from tests.support.engine import (
    Clock,
    Recorded,
    domain_of,
    drain,
    new_scheduler,
    random_tokens,
    run,
    solo,
    with_backend,
)


def requests(model, tenant, count, length, max_tokens):
    domain = domain_of(tenant)
    return [Recorded(model, domain, random_tokens(length, n), max_tokens) for n in range(count)]


def steps_to_first_token(scheduler, sequence):
    scheduler.batch.add(sequence)
    steps = drain(scheduler)
    return 1 + next(i for i, step in enumerate(steps) if sequence in [u.sequence for u in step])


def test_a_flood_of_long_prompts_does_not_hold_up_another_tenant(tiny_model):
    scheduler = new_scheduler(tiny_model, 1000)
    scheduler.batch.add(*requests(tiny_model, "flood", 8, 1500, 1))
    scheduler.step()
    assert steps_to_first_token(scheduler, *requests(tiny_model, "b", 1, 100, 1)) == 1


def test_a_tenant_cannot_keep_every_place_in_the_batch(tiny_model):
    scheduler = new_scheduler(tiny_model, 1000, running=4)
    scheduler.batch.add(*requests(tiny_model, "flood", 20, 4, 50))
    scheduler.step()
    assert steps_to_first_token(scheduler, *requests(tiny_model, "b", 1, 10, 1)) == 1


def test_a_tenant_cannot_keep_every_page(tiny_model):
    scheduler = new_scheduler(tiny_model, 16)
    scheduler.batch.add(*requests(tiny_model, "flood", 20, 50, 14))
    scheduler.step()
    assert steps_to_first_token(scheduler, *requests(tiny_model, "b", 1, 30, 1)) == 1


def test_small_requests_do_not_starve_a_large_one(tiny_model):
    scheduler = new_scheduler(tiny_model, 16)
    scheduler.batch.add(*requests(tiny_model, "flood", 200, 20, 10))
    scheduler.step()
    assert steps_to_first_token(scheduler, *requests(tiny_model, "b", 1, 250, 1)) < 30


def test_one_long_reply_that_fills_the_pool_does_not_shut_others_out(tiny_model):
    scheduler = new_scheduler(tiny_model, 100)
    scheduler.batch.add(*requests(tiny_model, "large", 1, 1200, 400))
    for _ in range(5):
        scheduler.step()
    assert 1 < steps_to_first_token(scheduler, *requests(tiny_model, "b", 1, 500, 1)) < 70


def test_decoding_goes_on_during_a_long_prefill(tiny_model):
    (talker,) = requests(tiny_model, "a", 1, 4, 30)
    steps = run(new_scheduler(tiny_model, 300), talker, *requests(tiny_model, "a", 1, 3000, 1))
    assert all(talker in [output.sequence for output in step] for step in steps)


def test_choices_of_one_prompt_share_its_pages(tiny_model):
    scheduler = new_scheduler(tiny_model, 1000)
    prompt = random_tokens(1600, 0)
    choices = [Recorded(tiny_model, domain_of("a"), prompt, 2, seed) for seed in range(8)]
    run(scheduler, *choices)
    assert scheduler.pool.accounts.held() == {"a": 100}
    assert min(choice.cached_tokens for choice in choices[1:]) > 1400


def test_logits_that_overflow_fail_only_their_own_request(tiny_model):
    def step(memory, batch):
        logits = tiny_model.backend.run(memory, batch)
        if len(batch) == 2:
            logits[0, 5] = np.inf
        return logits

    first, second = requests(tiny_model, "a", 2, 5, 3)
    steps = run(new_scheduler(with_backend(tiny_model, step), 4), first, second)
    assert [output.failure for output in steps[0]] == [Failure.NOT_FINITE, None]
    assert second.outcome == solo(tiny_model, second)


def test_a_violation_halts_the_engine_and_wipes_its_memory(tiny_model):
    def step(memory, batch):
        ((window, rows),) = batch
        owner = domain_of("b").owner if window.start else window.owner
        return tiny_model.backend.run(memory, [Chunk(replace(window, owner=owner), rows)])

    scheduler = new_scheduler(with_backend(tiny_model, step), 4)
    events = queue.Queue()
    engine = EngineCore(scheduler, events.put, events.put)
    engine.send(lambda s: s.batch.add(*requests(tiny_model, "a", 1, 40, 5)))
    assert len(events.get(timeout=60)) == 1
    assert "another domain" in str(events.get(timeout=60))
    engine.stop()
    assert not scheduler.pool.memory.data.any()


def counting_tokens(model, clock):
    """A scheduler, and a list that gets the tokens in each of its steps."""
    sizes = []

    def step(memory, batch):
        sizes.append(sum(len(work.window.tokens) for work in batch))
        return model.backend.run(memory, batch)

    return new_scheduler(with_backend(model, step), 1000, clock), sizes


def test_a_flood_takes_short_steps_only_while_a_lighter_tenant_is_about(tiny_model):
    clock = Clock()
    scheduler, sizes = counting_tokens(tiny_model, clock)
    scheduler.batch.add(*requests(tiny_model, "flood", 2, 4000, 1))
    for newcomer in ([], requests(tiny_model, "b", 1, 40, 1), []):
        scheduler.batch.add(*newcomer)
        scheduler.step()
    clock.now += 11
    scheduler.step()
    assert sizes == [288, 288, 24, 288]


def probe(model, tenant, length):
    (sequence,) = requests(model, tenant, 1, length, 1)
    sequence.is_probe = True
    return sequence


def test_probes_take_short_steps_only_while_a_customer_is_about(tiny_model):
    clock = Clock()
    scheduler, sizes = counting_tokens(tiny_model, clock)
    scheduler.batch.add(probe(tiny_model, "one", 1000), probe(tiny_model, "other", 1000))
    for newcomer in ([], requests(tiny_model, "b", 1, 40, 2), [], []):
        scheduler.batch.add(*newcomer)
        scheduler.step()
    clock.now += 11
    scheduler.step()
    assert sizes == [288, 40 + 24, 1 + 24, 24, 288]


def test_no_flood_starves_a_probe(tiny_model):
    scheduler = new_scheduler(tiny_model, 2000)
    scheduler.batch.add(*requests(tiny_model, "heavy", 8, 1500, 1))
    for tenant in "abcdefgh":
        scheduler.batch.add(*requests(tiny_model, tenant, 1, 250, 1))
    scheduler.step()
    assert steps_to_first_token(scheduler, probe(tiny_model, "one", 3 * 24)) == 3


def test_a_floods_many_choices_do_not_lengthen_a_light_tenants_step(tiny_model):
    sizes = []

    def step(memory, batch):
        sizes.append(len(batch))
        return tiny_model.backend.run(memory, batch)

    scheduler = new_scheduler(with_backend(tiny_model, step), 1000)
    scheduler.batch.add(*requests(tiny_model, "flood", 60, 2, 100))
    scheduler.batch.add(*requests(tiny_model, "b", 1, 4, 1))
    for _ in range(21):
        scheduler.step()
    scheduler.batch.add(*requests(tiny_model, "b", 1, 40, 1))
    scheduler.step()
    assert (sizes[0], *sizes[-2:]) == (61, 25, 2)
