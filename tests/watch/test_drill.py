import pytest

from partywall.lab.catalogue import FAULTS
from partywall.lab.scenarios import SCENARIOS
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
