"""What follows from mismatches, given what the sentinel's own requests then show."""

import asyncio
from types import SimpleNamespace

import pytest

from partywall.lifecycle.deployment import Deployment, Suspicion, Target
from partywall.runtimes.events import Shape
from partywall.supervisor import Supervisor
from partywall.verification.verifier import CheckResult
from partywall.watch.suspicions import Suspicions


def play(tenants, own=CheckResult.MATCH, checks_apart=1):
    """Each tenant in turn has a mismatch, on a prompt as long as its name."""
    seen = SimpleNamespace(findings=[], alerts=[], probed=[])

    async def reproduce(suspect):
        seen.probed.append(suspect.shape.prompt_tokens)
        return own

    async def scene():
        verifier = SimpleNamespace(reproduce=reproduce)
        target = Target(Deployment("m", "primary", None, verifier), "http://replica")
        recorder = SimpleNamespace(note=lambda *_, **__: None)
        alerts = SimpleNamespace(
            send=lambda kind, *_, **__: seen.alerts.append(kind), watch_has_stopped=pytest.fail
        )
        suspicions = Suspicions(recorder, alerts, Supervisor(), seen.findings.append)
        for number, tenant in enumerate(tenants):
            shape = Shape(len(tenant or ""))
            suspicions.add(Suspicion(target, tenant, "", shape, number * checks_apart))
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    asyncio.run(scene())
    return seen


@pytest.mark.parametrize("own", [CheckResult.MATCH, CheckResult.UNCHECKED])
def test_two_tenants_cannot_quarantine_or_flood_whatever_they_send(own):
    seen = play(["a"] * 500 + ["bb", None, "a"], own)
    assert (seen.findings, seen.probed) == ([], [1, 2, 0])
    assert seen.alerts == ["replay.mismatch"] * 3


def test_the_sentinels_own_evidence_is_a_finding():
    (finding,) = play(["abc"], CheckResult.MISMATCH).findings
    assert (finding.detector, finding.evidence["shape"]["prompt_tokens"]) == ("replay", 3)


def test_three_tenants_are_a_finding_only_close_together():
    assert len(play("abc", checks_apart=50).findings) == 1
    assert play("abcdef", checks_apart=51).findings == []
