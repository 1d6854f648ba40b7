"""The table of a model's transitions, and the tasks that carry them out."""

import asyncio
import itertools
import logging
from types import SimpleNamespace

import pytest

from partywall import supervisor
from partywall.lifecycle.deployment import Deployment, Finding, Target
from partywall.lifecycle.served_model import ServedModel
from partywall.lifecycle.transitions import Effect, State, Trigger, transition
from partywall.runtimes.protocol import RuntimeStatus
from partywall.store.model_store import ModelSettings
from tests.support.clients import admin, call, eventually, metric
from tests.support.inside import served_in_process


@pytest.mark.parametrize(("state", "trigger"), list(itertools.product(State, Trigger)))
def test_every_pair_keeps_the_tables_promises(state, trigger):
    after, effects = transition(state, trigger)
    if trigger in (Trigger.FINDING, Trigger.STORE_SAYS_QUARANTINED):
        assert after is not State.ACTIVE
    if after is State.ACTIVE and state is not State.ACTIVE:
        assert trigger is Trigger.STORE_SAYS_ACTIVE
        assert state not in (State.TRIPPED, State.RELAPSED), "the store has not heard of a finding"
    if state is State.ACTIVE:
        assert (Effect.WIPE in effects) == (after is not State.ACTIVE)
    assert (Effect.OPEN_INCIDENT in effects) == (after is State.TRIPPED and state is not after)


@pytest.fixture
def model():
    status = RuntimeStatus("embedded", "serving", 1)
    runtime = SimpleNamespace(health="serving", status=lambda: status)
    return ServedModel("m", [Deployment("m", role, runtime) for role in ("primary", "fallback")])


def leak_in(model):
    return Finding(Target(model.deployments["primary"], None), "replay", "It differed.")


def store_says(model, *quarantined, retest=None):
    settings = ModelSettings("m", quarantined=dict.fromkeys(quarantined), retest=retest)
    return [(deployment.role, effect) for deployment, effect in model.on_settings(settings)]


def test_a_finding_holds_until_the_store_has_recorded_and_then_lifted_it(model):
    model.on_finding(leak_in(model))
    roles = []
    for quarantined in ([], ["primary"], []):
        assert store_says(model, *quarantined) == []
        roles.append(model.role)
    assert roles == ["fallback", "fallback", "primary"]


def test_a_retest_answers_only_when_it_ends_and_a_finding_fails_it(model):
    assert store_says(model, "primary", retest="from before") == [("primary", Effect.WIPE)]
    for token, leaks, problem in (("1", True, "replay: It differed."), ("2", False, None)):
        assert store_says(model, "primary", retest=token) == [("primary", Effect.START_RETEST)]
        if leaks:
            assert model.on_finding(leak_in(model)) == []
        assert model.describe()["retest"] is None
        model.on_retest_ended("primary", None)
        assert model.describe()["retest"] == {"token": token, "problem": problem, "untested": []}
        assert model.availability_of("primary") == "quarantined"


def test_a_finding_that_comes_too_late_for_a_restore_opens_a_new_incident(model):
    store_says(model, "primary")
    store_says(model, "primary", retest="1")
    model.on_retest_ended("primary", None)
    late = leak_in(model)
    model.on_finding(late)
    assert model.describe()["retest"]["problem"] == "replay: It differed."
    assert ("primary", Effect.OPEN_INCIDENT) in store_says(model)
    assert (model.finding_in("primary"), model.role) == (late, "fallback")


def test_a_task_that_keeps_dying_is_restarted_and_alerts_once(monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_FIRST_PAUSE", 0.001)
    attempts = []
    alerts = []

    async def work():
        attempts.append(None)
        if len(attempts) < 4:
            raise KeyError("a secret tale")

    async def scene():
        tasks = supervisor.Supervisor()
        await tasks.start("work", work, alerts.append)
        return tasks.deaths["work"].count

    with caplog.at_level(logging.ERROR):
        assert (asyncio.run(scene()), len(attempts), len(alerts)) == (3, 4, 1)
    assert (caplog.text.count("KeyError"), "secret" in caplog.text) == (3, False)


@pytest.mark.parametrize(
    ("task", "part", "method"),
    [
        ("writing the ledger", "recorder._refusals", "take_counts"),
        ("reading tenants", "tenants._tenants", "snapshot_after"),
    ],
)
def test_a_servers_dead_task_is_shown_and_loses_nothing(tiny_folder, tmp_path, task, part, method):
    def die_once(*_):
        delattr(victim, method)
        raise KeyError

    with served_in_process(tiny_folder, tmp_path, replay=0) as server:
        owner, attribute = part.split(".")
        victim = getattr(getattr(server.instance.pipeline, owner), attribute)
        setattr(victim, method, die_once)
        eventually(lambda: call(server, "/v1/completions", {"prompt": "a"}).is_success)
        eventually(lambda: metric(server, "partywall_task_deaths_total", task=task) == 1)
        assert task in admin(server, "/state").text

        service = server.instance.admin
        (row,) = eventually(lambda: list(service.usage("a", None, None, None)))
        assert row["requests"] == 1
        eventually(lambda: "response" in [row["kind"] for row in service.ledger_rows()])
        assert call(server, "/ready").is_success
