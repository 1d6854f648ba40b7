import pytest

from partywall.isolation.domain import NO_OWNER, PUBLIC, derive_domain, passing_domain
from partywall.isolation.lease import Lease
from partywall.isolation.violations import IsolationError, PoolFullError
from partywall.runtimes.embedded.shared_prompts import publish
from tests.support.engine import ROOT, Clock, domain_of, new_pool, random_tokens, write

A, B, C = map(domain_of, "abc")
TEXT = random_tokens(64, 0)


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def pool(tiny_model, clock):
    return new_pool(tiny_model, 12, lifetime=10, clock=clock)


@pytest.fixture
def send(tiny_model, pool):
    """Runs a prompt, and returns how many of its tokens were cached."""

    def send(domain, tokens):
        lease = Lease(pool, domain, tokens, reuse=len(tokens))
        if (cached := lease.written) < len(tokens):
            write(tiny_model, pool, lease)
        lease.release()
        return cached

    return send


def test_only_the_same_domain_hits(send):
    assert [send(d, TEXT) for d in (A, B, domain_of("a", "salt"), A)] == [0, 0, 0, 64]


def test_a_hit_ends_at_the_first_page_that_differs(send):
    send(A, TEXT)
    assert send(A, [*TEXT[:40], 0, *TEXT[41:]]) == 32


def test_the_same_tokens_after_another_prefix_miss(send):
    send(A, TEXT)
    assert send(A, TEXT[16:]) == 0


def test_an_unwritten_page_is_never_cached(tiny_model, pool, send):
    aborted = Lease(pool, A, TEXT, reuse=0)
    write(tiny_model, pool, aborted, 31)
    aborted.release()
    assert send(A, TEXT) == 16


def test_shared_prompts_are_read_by_all_and_grow_for_none(tiny_model, pool, send):
    publish([TEXT[:32]], tiny_model, pool)
    assert [send(d, TEXT) for d in (A, B, A)] == [32, 32, 64]
    assert pool.accounts.held()[PUBLIC.tenant] == 2


@pytest.mark.parametrize(("reserves", "kept"), [({"a": 8}, 8), ({}, 6)])
def test_a_reserve_survives_a_flood(pool, send, reserves, kept):
    pool.set_reserves(reserves)
    send(A, TEXT)
    send(A, random_tokens(64, 99))
    for seed in range(1, 9):
        send(B, random_tokens(64, seed))
    assert pool.accounts.held()["a"] == kept


def test_the_largest_borrower_gives_back_first(pool, send):
    send(A, TEXT[:32])
    send(B, random_tokens(160, 1))
    send(C, TEXT)
    assert pool.accounts.held() == {"a": 2, "b": 6, "c": 4}


def test_nobody_else_can_lease_an_unused_reserve(pool):
    pool.set_reserves({"a": 9})
    with pytest.raises(PoolFullError):
        Lease(pool, B, TEXT, reuse=0)
    assert Lease(pool, A, TEXT * 3, reuse=0).length == 192


def test_idle_pages_expire_and_use_renews_them(pool, send, clock):
    send(A, TEXT)
    clock.now = 6
    send(A, TEXT[:32])
    clock.now = 11
    pool.expire()
    assert pool.accounts.held() == {"a": 2}
    clock.now = 17
    pool.expire()
    assert not pool.memory.data.any()


def test_purge_reaches_running_requests_when_they_end(tiny_model, pool, send):
    send(A, TEXT)
    running = Lease(pool, A, TEXT + TEXT, reuse=64)
    pool.purge("a")
    write(tiny_model, pool, running)
    running.release()
    assert pool.memory.free_pages == 12
    assert not pool.memory.data.any()


def test_a_released_lease_is_useless(pool):
    lease = Lease(pool, A, TEXT, reuse=0)
    lease.release()
    for use in (lambda: lease.window(1), lambda: lease.extend([1]), lease.commit, lease.release):
        with pytest.raises(IsolationError):
            use()


def test_no_salt_leads_out_of_a_tenant():
    salts = [None, "", "tenant", "b", "salt:"]
    owners = [derive_domain("a", key, salt).owner for key in (b"1", b"2") for salt in salts]
    assert len({*owners, NO_OWNER, PUBLIC.owner}) == len(owners) + 2


def test_the_trusted_core_stays_small():
    files = (ROOT / "src/partywall/isolation").glob("*.py")
    assert 0 < sum(len(file.read_text().splitlines()) for file in files) < 750


def test_end_users_and_salts_never_meet():
    labels = [(None, None), ("x", None), (None, "x"), ("x", "x"), (None, "y"), ("user:x", None)]
    assert len({derive_domain("a", b"secret", *label).owner for label in labels}) == len(labels)


def test_a_passing_domain_leaves_nothing(tiny_model):
    pool = new_pool(tiny_model, 4)
    write(tiny_model, pool, lease := Lease(pool, passing_domain("a"), [5] * 40, reuse=0))
    lease.release()
    assert (pool.memory.data.any(), pool.memory.free_pages) == (False, 4)
