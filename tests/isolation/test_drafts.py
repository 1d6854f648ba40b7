"""A rejected draft leaves no trace, and drafting tells another tenant nothing."""

from dataclasses import replace

import pytest

from partywall.engine.speculation.speculator import SECONDS_ALONE
from partywall.isolation.lease import Chunk, Lease
from partywall.isolation.violations import IsolationError
from tests.support.engine import (
    Recorded,
    domain_of,
    drain,
    load,
    new_pool,
    random_tokens,
    run,
    write,
)
from tests.support.families import FAMILIES
from tests.support.speculation import speculating
from tests.support.tiny import write_tiny_model

A, B = map(domain_of, "ab")
TEXT = random_tokens(70, 0)


def with_drafts_run(model, pool):
    """45 tokens are written, and then 25 more that are not yet committed."""
    lease = Lease(pool, A, TEXT, reuse=0)
    write(model, pool, lease, 45)
    window = lease.window(25)
    model.backend.run(pool.memory, [Chunk(window, 0)])
    return lease, window


def repeating(model, domain=A, length=60):
    return Recorded(model, domain, TEXT[:20], length, logit_bias={9: 100})


@pytest.mark.parametrize("family", ["granite", "gemma4", "mistral", "glm"])
@pytest.mark.parametrize("weights", ["bf16", "w8a8"])
def test_it_leaves_memory_as_if_the_drafts_had_never_run(tmp_path, family, weights):
    model = load(write_tiny_model(tmp_path, **FAMILIES[family]), None, 1, weights)
    plain, drafted = (new_pool(model, 5 * (1 + model.spec.layout.side_pages)) for _ in range(2))
    write(model, plain, Lease(plain, A, TEXT, reuse=0), 47)
    lease, _ = with_drafts_run(model, drafted)
    model.roll_back(drafted.memory, lease, 47)
    lease.commit()
    assert (lease.written, lease.length) == (47, 47)
    assert (drafted.memory.data == plain.memory.data).all()
    assert (drafted.memory.written == plain.memory.written).all()


def test_a_cached_page_is_never_rolled_back(tiny_model):
    lease, _ = with_drafts_run(tiny_model, pool := new_pool(tiny_model, 5))
    with pytest.raises(IsolationError, match="others may read"):
        tiny_model.roll_back(pool.memory, lease, 31)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"owner": B.owner}, "another domain"), ({"tokens": TEXT[45:69]}, "written length")],
)
def test_rolling_back_is_checked_as_a_step_is(tiny_model, change, words):
    _, window = with_drafts_run(tiny_model, pool := new_pool(tiny_model, 5))
    before = pool.memory.data.copy()
    with pytest.raises(IsolationError, match=words):
        tiny_model.backend.roll_back(pool.memory, replace(window, **change))
    assert (pool.memory.data == before).all()


def test_drafts_that_a_back_end_fails_to_wipe_are_never_cached(tiny_model):
    lease, _ = with_drafts_run(tiny_model, new_pool(tiny_model, 5))
    lease.roll_back(47, wipe=lambda window: None)
    with pytest.raises(IsolationError, match="more rows"):
        lease.commit()


def test_recurrent_state_is_never_rolled_back(tmp_path):
    model = load(write_tiny_model(tmp_path, **FAMILIES["qwen3.5"]), threads=1)
    lease, _ = with_drafts_run(model, pool := new_pool(model, 200))
    with pytest.raises(IsolationError, match="recurrent"):
        model.roll_back(pool.memory, lease, 47)


def test_no_step_that_another_tenant_could_time_has_drafts(tiny_model):
    scheduler = speculating(tiny_model)
    run(scheduler, repeating(tiny_model), repeating(tiny_model, B, 5))
    # A step takes a second, and the wait runs from the start of the last one together.
    plain = [40, *[2] * 4, *[1] * (SECONDS_ALONE - 1)]
    assert scheduler.rows[: len(plain)] == plain
    assert scheduler.rows[len(plain)] > 1


def test_no_step_for_two_of_a_tenants_domains_has_drafts(tiny_model):
    scheduler = speculating(tiny_model)
    run(scheduler, repeating(tiny_model), repeating(tiny_model, domain_of("a", "salt")))
    assert set(scheduler.rows[1:]) == {2}


def test_drafts_owe_nothing_to_an_earlier_request(tiny_model):
    def steps_after(*earlier):
        run(scheduler := speculating(tiny_model), *earlier)
        scheduler.pool.clock.now += SECONDS_ALONE
        scheduler.rows.clear()
        run(scheduler, Recorded(tiny_model, B, TEXT, 60, temperature=0))
        return scheduler.rows

    assert steps_after(Recorded(tiny_model, A, TEXT, 60, temperature=0)) == steps_after()


@pytest.mark.parametrize("ending", ["finished", "cancelled", "halted"])
def test_a_draft_model_keeps_nothing(tiny_model, tiny_folder, ending):
    scheduler = speculating(tiny_model, tiny_folder)
    memory = scheduler.batch.speculator.model.memory
    scheduler.batch.add(sequence := Recorded(tiny_model, A, TEXT, 30))
    while not memory.data.any():
        assert scheduler.step() is not None
    {
        "finished": lambda: drain(scheduler),
        "cancelled": lambda: scheduler.batch.remove(sequence),
        "halted": scheduler.wipe_all,
    }[ending]()
    assert (memory.data.any(), memory.scratch.any()) == (False, False)
