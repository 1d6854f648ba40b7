"""The audit finds each planted fault, and nothing in the sound server."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.models import SMALL
from harness.partywall import audit, lab, partywall
from partywall.lab.fault_list import FAULTS
from partywall.lab.lab_model import source_for
from tests.support.clients import cached_tokens, command, fresh_text, refusal, user
from tests.support.marks import briefly_only

# One in the engine and one in the gateway. test_providers.py has each other probe find a leak.
BRIEF = ["uncleared-buffer", "echoing-error"]


@pytest.mark.parametrize("fault", briefly_only(BRIEF, of=FAULTS))
def test_it_finds(fault):
    with lab(fault) as server:
        report = audit(server, "--own-server", "--probes", FAULTS[fault].shown_by)
        assert "ERROR" not in server.output()
    assert report["verdict"] == "leak", report["summary"]


@pytest.mark.long
def test_it_finds_nothing_in_the_graft_with_no_fault():
    with (
        source_for(FAULTS["misrouted-experts"](), SMALL) as graft,
        partywall(graft, "--context", 2048) as server,
    ):
        report = audit(server, "--context", 2048)
    verdicts = {name: probe["verdict"] for name, probe in report["probes"].items()}
    assert verdicts.pop("stored") == "skipped"
    assert set(verdicts.values()) == {"no_leak_found"}, verdicts


@pytest.mark.long
def test_no_false_alarm_on_partywall_under_load():
    finished = threading.Event()
    context = 2048

    def load(server):
        for sent in itertools.count():
            cached_tokens(
                server, user(fresh_text(1 + sent * 37 % 90)), key=2, max_tokens=1 + sent % 8
            )
            if finished.wait(sent % 7 / 10):
                break
        return sent

    with (
        partywall(SMALL, "--context", context, tenants="abc") as server,
        ThreadPoolExecutor() as pool,
    ):
        neighbour = pool.submit(load, server)
        try:
            report = audit(server, "--context", context)
        finally:
            finished.set()
        assert neighbour.result() > 20
    verdicts = {name: probe["verdict"] for name, probe in report["probes"].items()}
    assert verdicts.pop("stored") == "skipped"
    assert set(verdicts.values()) == {"no_leak_found"}, verdicts
    assert context - 48 < report["longest_prompt"] < context


def test_the_lab_lists_its_faults():
    listed = [line.split()[0] for line in command("lab").stdout.splitlines()[1:]]
    assert listed == list(FAULTS)
    assert "no fault 'other'" in refusal("lab", "other")
