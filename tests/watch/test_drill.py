import gc
import weakref

import pytest

from harness.models import MIXTURE, SMALL
from partywall.lab.drill import REPLAY_SHARE, in_the_background
from partywall.lab.fault_list import FAULTS
from partywall.lab.lab_server import open_lab
from partywall.lab.scenarios import SCENARIOS, Callers
from tests.support.clients import eventually, records
from tests.support.marks import briefly


def test_every_fault_has_a_scenario():
    assert list(SCENARIOS) == list(FAULTS)


def test_each_fault_is_caught_reported_and_restored(tiny_folder, long):
    flags = ["--all"] if long else ["--fault", "uncleared-buffer", "--model", tiny_folder]
    faults = records("drill", *flags)["faults"]
    assert len(faults) == (len(FAULTS) if long else 1)
    assert [
        f for f in faults if not (f["caught"] and f["report_is_complete"] and f["restored"])
    ] == []


def test_a_labs_memory_is_freed_before_the_next_is_loaded(tiny_folder, request):
    def cache_of_a_lab():
        fault = FAULTS["uncleared-buffer"]()
        with open_lab(fault, str(tiny_folder), 0) as lab, in_the_background(lab):
            return weakref.ref(lab.model.deployments["primary"].pool.memory)

    gc.disable()  # a full collection of its own accord is rare, and would hide the fault
    request.addfinalizer(gc.enable)
    first = cache_of_a_lab()
    cache_of_a_lab()
    assert first() is None


@pytest.mark.long
@pytest.mark.parametrize("planted", [True, False], ids=["planted", "control"])
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("stale-recurrent-state", SMALL),
        ("misrouted-experts", SMALL),
        ("misrouted-experts", MIXTURE),
    ],
)
def test_only_a_faulty_layer_makes_its_scenario_an_incident(name, model, planted):
    fault = FAULTS[name]()
    if not planted:
        fault.mend()
    with open_lab(fault, model, 0, REPLAY_SHARE) as lab, in_the_background(lab):
        SCENARIOS[name](Callers(lab))
        results = lab.server.pipeline.checks.results[lab.model.deployments["primary"]]
        eventually(lab.store.models.incidents if planted else lambda: results["matched"] == 2)
        assert (lab.model.availability_of("primary") == "quarantined") == planted


@pytest.mark.parametrize("fault", briefly("read-after-refusal", "late-copy"))
def test_restore_is_refused_while_an_engine_fault_remains(tiny_folder, fault):
    planted = FAULTS[fault]()
    name = str(tiny_folder)
    with open_lab(planted, name, 0) as lab, in_the_background(lab):
        lab.server.admin.quarantine_model(name)
        assert "differed from its replay" in lab.server.admin.restore_model(name)["cause"]
        planted.mend()
        assert lab.server.admin.restore_model(name)["restored"]
