"""When a llama.cpp slot's cache may be reused, under every order of events that matters."""

import asyncio
from contextlib import suppress

import pytest

from partywall.runtimes.upstream.engine_client import EngineError
from partywall.runtimes.upstream.replica_lease import ReplicaLease
from partywall.runtimes.upstream.slots import Slots
from tests.support.engine import Clock, domain_of


class World:
    def __init__(self):
        self.clock = Clock()
        self.holders = 1
        self.lease = ReplicaLease(self, "replica", self.clock)
        self.slots = Slots(1, self.lease, self.clock)
        self.slots.allow_reuse()
        self.lease.renew()

    def renew(self, replica, holder, seconds):
        return self.holders

    def wait(self, seconds):
        for _ in range(seconds):
            self.clock.now += 1
            self.lease.renew()

    def reuses(self, tenant, ending="ran"):
        async def send():
            with suppress(EngineError):
                async with self.slots.use(domain_of(tenant)) as slot:
                    if ending == "ran":
                        slot.confirm()
                    if ending == "refused":
                        raise EngineError("", 400)
            return slot.fields["cache_prompt"]

        return asyncio.run(send())


@pytest.fixture
def world():
    return World()


def test_only_the_last_domain_reuses(world):
    assert [world.reuses(tenant) for tenant in "aabba"] == [False, True, False, True, False]


@pytest.mark.parametrize("ending", ["refused", "abandoned"])
def test_a_request_that_never_ran_takes_no_ownership(world, ending):
    world.reuses("a")
    world.reuses("b", ending)
    assert not world.reuses("b")


def test_an_abandoned_request_may_still_land_after_the_next(world):
    world.reuses("a", "abandoned")
    assert [world.reuses("b") for _ in range(3)] == [False] * 3
    world.wait(11)
    assert [world.reuses("b") for _ in range(2)] == [False, True]


def test_nothing_is_reused_beside_another_gateway_or_from_before_it_left(world):
    world.reuses("a")
    world.holders = 2
    world.wait(1)
    assert [world.reuses("a") for _ in range(2)] == [False, False]
    world.holders = 1
    world.wait(1)
    assert [world.reuses("a") for _ in range(2)] == [False, True]


def test_a_gateway_that_was_not_looking_forgets_the_owners(world):
    world.reuses("a")
    world.clock.now += 2
    world.lease.renew()
    assert not world.reuses("a")


def test_a_newcomer_waits_until_the_holder_must_have_noticed(world):
    world.holders = 2
    (newcomer := ReplicaLease(world, "replica", world.clock)).renew()
    while not newcomer.may_send:
        world.clock.now += 0.1
    assert world.lease.tenure is None


def test_without_the_store_it_stops_sending(world):
    world.clock.now += 5
    assert not world.lease.may_send


def test_waiting_tenants_take_turns(world):
    order = []

    async def send(tenant):
        async with world.slots.use(domain_of(tenant)):
            order.append(tenant)
            await asyncio.sleep(0)

    async def flood():
        await asyncio.gather(*map(send, "aaaaab"))

    asyncio.run(flood())
    assert "".join(order) == "aabaaa"
