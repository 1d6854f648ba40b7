"""Gateways that share a store admit a replica once between them."""

import asyncio
from contextlib import ExitStack

import pytest

from harness.postgres import postgres
from partywall.runtimes.upstream.admission import Findings, UnprovenError
from partywall.runtimes.upstream.engines.engine_adapter import RefusalError
from partywall.runtimes.upstream.shared_admission import SharedAdmission
from partywall.store.store import open_store
from tests.support.clients import call, eventually
from tests.support.fleet_stand_ins import RankGuards, Sglang
from tests.support.fleets import table_for, watched


def admissions_of(engine):
    """Each begins with this chat."""
    return sum("Hello there" in str(one.body.get("messages")) for one in engine.served)


@pytest.fixture
def fleet(tiny, tiny_folder):
    """Gives an engine, and a way to start gateways in front of it."""
    with ExitStack() as stack:
        database = stack.enter_context(postgres())
        engine = Sglang(tiny)
        engine.guard = RankGuards(1)
        models = {"m": table_for(stack, tiny, tiny_folder, [engine], context=640)}
        started = []

        def start(**options):
            tenants = () if started else ["a"]
            server = watched(tiny, models, database=database.url, tenants=tenants, **options)
            started.append(stack.enter_context(server))
            started[-1].keys = started[0].keys
            return started[-1]

        yield engine, start


def answers(server):
    return call(server, "/v1/completions", {"prompt": "a", "max_tokens": 1}).status_code == 200


def test_three_gateways_admit_a_replica_once_for_each_start(fleet, long):
    engine, start = fleet
    gateways = [start()]
    probes = len(engine.served)
    gateways += [start(), start()]
    assert (admissions_of(engine), len(engine.served)) == (1, probes)
    assert all(map(answers, gateways))
    replicas = [server.view()["replicas"][0] for server in gateways]
    assert len({one["admitted_by"] for one in replicas}) == 1
    assert {one["protection"] for one in replicas} == {"guarded"}
    if not long:
        return

    # This time all three are there, and race.
    engine.restart()
    for server, earlier in zip(gateways, replicas, strict=True):
        eventually(lambda s=server, e=earlier: s.view()["replicas"][0]["started"] > e["started"])
    assert admissions_of(engine) == 2
    assert all(map(answers, gateways))


@pytest.mark.long
def test_a_newcomer_does_not_take_a_guard_on_trust(fleet):
    engine, start = fleet
    first = start()
    first.process.kill()
    engine.guard = None
    second = start()
    eventually(lambda: second.states() == ["serving"])
    assert (second.view()["protection"], admissions_of(engine)) == ("partitioned", 2)


@pytest.mark.long
def test_another_takes_over_from_a_gateway_that_dies_during_the_test(fleet):
    engine, start = fleet
    first = start()
    engine.before = lambda rank, body: first.process.kill() if "messages" in body else None
    engine.restart()
    first.process.wait(60)
    engine.before = lambda *_: None
    assert answers(start())
    assert admissions_of(engine) == 3


def outcomes_of(folder, asks):
    """Gateways ask in turn, each as (subject, identity, its test's error). Gives who tested."""

    async def ask(shared, number, subject, identity, error=None):
        async def test():
            if error:
                raise error(f"by {number}")
            facts = dict.fromkeys(("takes_tools", "takes_developer"), True)
            facts |= dict.fromkeys(("vocabulary", "noise"))
            return Findings(context=number, template_tokens=0, warnings=[], **facts)

        try:
            return (await shared.findings(subject, [identity], test)).context
        except RefusalError as refusal:
            return str(refusal)

    with open_store(folder) as store:
        return [
            asyncio.run(ask(SharedAdmission(store.admissions), number, *one))
            for number, one in enumerate(asks)
        ]


@pytest.mark.parametrize(
    ("asks", "expected"),
    [
        ([("x", "run"), ("x", "run"), ("x", "next"), ("x", "next")], [0, 0, 2, 2]),
        ([("x", "run"), ("other settings", "run"), ("x", "run")], [0, 1, 0]),
        ([("x", None), ("x", None)], [0, 1]),  # it may have restarted between the two
        ([("x", "run", RefusalError), ("x", "run"), ("x", "next")], ["by 0", "by 0", 2]),
        ([("x", "run", UnprovenError), ("x", "run")], ["by 0", 1]),
    ],
)
def test_a_result_stands_only_for_the_run_and_settings_that_were_tested(tmp_path, asks, expected):
    assert outcomes_of(tmp_path, asks) == expected
