import pytest

from partywall.lab.catalogue import FAULTS
from partywall.lab.drill import in_the_background
from partywall.lab.scenarios import SCENARIOS
from partywall.lab.server import lab_server
from partywall.watch.restore import restore
from tests.support.clients import records


def test_every_fault_has_a_scenario():
    assert list(SCENARIOS) == list(FAULTS)


@pytest.mark.parametrize("flags", [[], pytest.param(["--all"], marks=pytest.mark.long)])
def test_each_fault_is_caught_reported_and_restored(flags):
    faults = records("drill", *flags)["faults"]
    assert len(faults) == (len(FAULTS) if flags else 1)
    assert [
        f for f in faults if not (f["caught"] and f["report_is_complete"] and f["restored"])
    ] == []


@pytest.mark.parametrize("fault", ["read-after-refusal", "late-copy"])
def test_restore_is_refused_while_an_engine_fault_remains(tiny_folder, fault):
    planted, name = FAULTS[fault](), str(tiny_folder)
    with lab_server(planted, name, 0) as bench, in_the_background(bench):
        bench.store.models.quarantine(name, "primary")
        assert "differed from its replay" in restore(bench.store, name)
        planted.active = False
        assert restore(bench.store, name) is None
