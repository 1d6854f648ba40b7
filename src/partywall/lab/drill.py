"""Plays a whole incident on a throwaway server, from the leak to the restoration."""

import asyncio
import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from partywall.json_stream import json_pieces
from partywall.json_values import Json
from partywall.lab.fault import Fault
from partywall.lab.lab_model import GRAFT_NOTICE, is_grafted
from partywall.lab.lab_server import Lab, open_lab
from partywall.lab.scenarios import BYSTANDER, SCENARIOS, VICTIM, Callers
from partywall.lifecycle.deployment import Target
from partywall.watch.own_probes import PARTITION
from partywall.watch.sentinel import QUICK_PROBES, Lane

Result = TypeVar("Result")
Say = Callable[[str], object]

REPLAY_SHARE = 1.0
SENTINEL_SHARE = 0.95
_SECONDS_TO_CATCH = 60
_SECONDS_TO_PROBE = 600


@dataclass
class DrillResult:
    name: str
    caught: bool = False
    seconds_to_quarantine: float | None = None
    detector: str | None = None
    report_is_complete: bool = False
    restored: bool = False


def wait_for(find: Callable[[], Result], seconds: float) -> Result:
    deadline = time.monotonic() + seconds
    while not (found := find()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found


@contextmanager
def in_the_background(lab: Lab) -> Iterator[asyncio.AbstractEventLoop]:
    loops: list[asyncio.AbstractEventLoop] = []
    arguments = [lambda: loops.append(asyncio.get_running_loop())]
    thread = threading.Thread(target=lab.server.run, args=arguments, daemon=True)
    thread.start()
    try:
        wait_for(lambda: loops and lab.store.fleet.reports(), _SECONDS_TO_CATCH)
        yield loops[0]
    finally:
        lab.server.stop()
        thread.join()


def drill(fault: Fault, model: str, say: Say) -> DrillResult:
    result = DrillResult(fault.name)
    say(f"\nThe fault, {fault.name}: {fault.summary}")
    if is_grafted(fault, model):
        say(f"  Model.      {GRAFT_NOTICE}")
    with (
        open_lab(fault, model, 0, REPLAY_SHARE, with_others=True) as lab,
        in_the_background(lab) as loop,
    ):
        callers = Callers(lab)
        SCENARIOS[fault.name](callers)
        say(f"  Leak.       A prompt of the {VICTIM}'s has reached the {BYSTANDER}.")
        wait_for(lambda: lab.server.pipeline.checks.idle, _SECONDS_TO_CATCH)
        if lab.model.availability_of("primary") != "quarantined":
            loop.call_soon_threadsafe(_send_the_sentinel, lab)
        if not (incidents := wait_for(lab.store.models.incidents, _SECONDS_TO_CATCH)):
            say(f"  MISSED.     Nothing was found in {_SECONDS_TO_CATCH} seconds.")
            return result
        incident = incidents[0]
        result.caught = True
        result.detector = incident.details["detector"]
        seconds = round(incident.opened - callers.first_leak, 2)
        result.seconds_to_quarantine = seconds
        say(f"  Detection.  By {result.detector}: {incident.details['summary']}")
        say(f"  Quarantine. {seconds} seconds after the leak, as incident {incident.id}.")
        result.report_is_complete = _report(lab, incident.id, callers, say)

        if not incident.is_in_the_gateway and lab.model.availability == "serving":
            callers.send(BYSTANDER, "Hello")
            say(f"  Switch.     Requests now go to the sound {lab.model.role} runtime.")
        else:
            say(f"  Switch.     There is no sound runtime to serve. {incident.containment}")
        fault.mend()
        problem = lab.server.admin.restore_model(model)["cause"]
        result.restored = problem is None
        say(f"  Restore.    The fault is mended; {problem or 'probes pass, and it serves again'}.")
    return result


def _send_the_sentinel(lab: Lab) -> None:
    # The sound runtimes are probed once there is an incident.
    target = Target(lab.model.deployments["primary"], None)
    lab.server.sentinel.start([Lane((PARTITION, *QUICK_PROBES), True, SENTINEL_SHARE)], only=target)


def report_of(lab: Lab, incident_id: str) -> Json:
    with lab.server.admin.incident_report(incident_id) as report:
        whole: Json = json.loads("".join(json_pieces(report)))
    return whole


def _report(lab: Lab, incident_id: str, callers: Callers, say: Say) -> bool:
    wait_for(lambda: report_of(lab, incident_id)["others"]["finished"], _SECONDS_TO_PROBE)
    report = report_of(lab, incident_id)
    results = report["others"]["results"]
    leaks = sum(one["verdict"] == "leak" for one in results)
    say(
        f"  Others.     {len(results)} probes of the other model and runtime; {leaks} found a leak."
    )
    tenants = {tenant["tenant"]: tenant for tenant in report["tenants"]}
    for name, tenant in tenants.items():
        leaked, received = (len(tenant[f"may_have_{what}"]) for what in ("leaked", "received"))
        say(f"  Report.     The {name}'s requests: {leaked} may have leaked, {received} received.")
    # A read of an open route never reaches the ledger, so the report must say that anyone could.
    named = bool(callers.received) or report["any_tenant_could_read"]
    truth = [
        (VICTIM, "may_have_leaked", callers.leaked),
        (BYSTANDER, "may_have_received", callers.received),
    ]
    return named and all(
        set(ids) <= set(tenants.get(t, {}).get(kind, [])) for t, kind, ids in truth
    )
