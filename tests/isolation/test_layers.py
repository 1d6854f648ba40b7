"""Ownership, wiping and bounds each stop the incident with the other two out of the way."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from partywall.isolation.domain import PUBLIC
from partywall.isolation.lease import Chunk, Lease
from partywall.isolation.memory import PageMemory
from partywall.isolation.violations import IsolationError
from tests.support.engine import (
    Recorded,
    all_logits,
    digest_of,
    domain_of,
    load,
    new_pool,
    random_tokens,
    run,
    scheduler_over,
    with_backend,
    write,
)
from tests.support.families import FAMILIES
from tests.support.tiny import write_tiny_model

A = domain_of("a")
B = domain_of("b")
LENGTH = 40


class Unwiped(PageMemory):
    def wipe(self, page):
        pass


def pool_after_a_secret(model, memory, seed):
    pool = new_pool(model, 3, memory)
    lease = Lease(pool, A, random_tokens(LENGTH, seed), reuse=0)
    write(model, pool, lease)
    lease.release()
    pool.purge("a")
    return pool


def skipping_the_prompt(pool):
    """As in the incident: pages reserved for a whole prompt, and only its last token run."""
    window = Lease(pool, B, [7] * LENGTH, reuse=0).window(LENGTH)
    return replace(window, start=LENGTH - 1, tokens=[7])


@pytest.mark.parametrize(("memory", "different_answers"), [(PageMemory, 1), (Unwiped, 2)])
def test_wiping_alone_hides_the_last_owner(tiny_model, memory, different_answers):
    answers = set()
    for secret in (1, 2):
        pool = pool_after_a_secret(tiny_model, memory, secret)
        window = skipping_the_prompt(pool)
        pool.memory.written[window.pages] = [16, 16, 7]
        answers.add(digest_of(tiny_model.backend.run(pool.memory, [Chunk(window, 1)])))
    assert len(answers) == different_answers


def test_bounds_alone_refuse_rows_that_were_never_written(tiny_model):
    pool = pool_after_a_secret(tiny_model, Unwiped, 1)
    with pytest.raises(IsolationError, match="written length"):
        tiny_model.backend.run(pool.memory, [Chunk(skipping_the_prompt(pool), 1)])


def test_ownership_alone_refuses_another_domains_live_pages(tiny_model):
    pool = new_pool(tiny_model, 3, Unwiped)
    lease = Lease(pool, A, random_tokens(LENGTH, 1), reuse=0)
    write(tiny_model, pool, lease, LENGTH - 1)
    before = pool.memory.data.copy()
    with pytest.raises(IsolationError, match="another domain"):
        tiny_model.backend.run(pool.memory, [Chunk(replace(lease.window(1), owner=B.owner), 1)])
    assert (pool.memory.data == before).all()


def test_a_window_is_dead_once_its_page_was_freed(tiny_model):
    pool = new_pool(tiny_model, 1)
    first = Lease(pool, A, [1, 2], reuse=0)
    late = first.window(2)
    first.release()
    Lease(pool, A, [3, 4], reuse=0)
    with pytest.raises(IsolationError, match="released"):
        tiny_model.backend.run(pool.memory, [Chunk(late, 1)])


def test_a_tenant_cannot_write_to_a_public_page(tiny_model):
    pool = new_pool(tiny_model, 1)
    window = Lease(pool, PUBLIC, [1, 2], reuse=0).window(2)
    with pytest.raises(IsolationError, match="another domain"):
        tiny_model.backend.run(pool.memory, [Chunk(replace(window, owner=A.owner), 1)])


def test_a_page_cannot_have_two_writers(tiny_model):
    pool = new_pool(tiny_model, 1)
    work = Chunk(Lease(pool, A, [1, 2], reuse=0).window(2), 1)
    with pytest.raises(IsolationError, match="two writers"):
        tiny_model.backend.run(pool.memory, [work, work])


@pytest.mark.parametrize(
    "change",
    [{"pages": [1]}, {"pages": [-1]}, {"pages": [2**40]}, {"start": -1}, {"tokens": [1] * 17}],
)
def test_a_window_cannot_leave_the_pool(tiny_model, change):
    pool = new_pool(tiny_model, 1)
    window = Lease(pool, A, [1, 2], reuse=0).window(2)
    with pytest.raises(IsolationError, match="bounds"):
        tiny_model.backend.run(pool.memory, [Chunk(replace(window, **change), 1)])


def test_scratch_is_zero_after_a_step(tiny_model):
    pool = pool_after_a_secret(tiny_model, PageMemory, 1)
    assert pool.memory.scratch.size
    assert not pool.memory.scratch.any()


@pytest.mark.parametrize(
    ("other", "words"), [(B, "another domain"), (A, "another sequence")], ids=["tenant", "request"]
)
def test_logits_that_are_handed_to_the_wrong_sequence_are_refused(tiny_model, other, words):
    def mixing_them_up(memory, batch):
        return tiny_model.step(memory, batch)[::-1]

    # Two tenants' prompts can be the same, so there only the domain tells them apart.
    secret = Recorded(tiny_model, A, [5, 6, 7], 1)
    reader = Recorded(tiny_model, other, [5, 6, 7 if other is B else 8], 1)
    scheduler = scheduler_over(SimpleNamespace(step=mixing_them_up), new_pool(tiny_model, 2))
    with pytest.raises(IsolationError, match=words):
        run(scheduler, secret, reader)
    assert secret.digests == reader.digests == []


@pytest.mark.parametrize("position", [0, 2])
def test_logits_are_refused_at_another_position(tiny_model, position):
    pool = new_pool(tiny_model, 1)
    (logits,) = tiny_model.step(pool.memory, [Lease(pool, A, [5, 6], reuse=0).chunk(2, 1)])
    assert len(logits.read(A, [5, 6], 1)) == 1
    with pytest.raises(IsolationError, match="another sequence"):
        logits.read(A, [5, 6], position)


def test_a_back_end_that_drops_a_row_of_logits_is_caught(tiny_model):
    pool = new_pool(tiny_model, 2)
    batch = [Lease(pool, domain, [5, 6], reuse=0).chunk(2, 1) for domain in (A, B)]
    careless = with_backend(tiny_model, lambda *step: tiny_model.backend.run(*step)[1:])
    with pytest.raises(IsolationError, match="other rows"):
        careless.step(pool.memory, batch)


@pytest.mark.parametrize("left_over", [0x7E00, 0xFFFF, 0x7F80, 0x1234])
def test_what_a_page_held_before_has_no_say_in_integer_attention(tmp_path, left_over):
    model = load(write_tiny_model(tmp_path, **FAMILIES["gemma4"]), None, 1, "w8a8")
    pool = new_pool(model, 5 * (1 + model.spec.layout.side_pages))
    pool.memory.data[:] = left_over
    lease = Lease(pool, domain_of("a"), tokens := random_tokens(70, 0), reuse=0)
    logits = [write(model, pool, lease, count, rows=count) for count in (1, 2, 6, 10, 51)]
    assert np.array_equal(np.concatenate(logits), all_logits(model, tokens))
