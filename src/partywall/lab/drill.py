"""Plays a whole incident on a throwaway server, from the leak to the restoration."""

import asyncio
import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from partywall.errors import SetupError
from partywall.json_stream import json_pieces
from partywall.json_values import Json
from partywall.lab.fault import Fault
from partywall.lab.lab_model import GRAFT_NOTICE, is_grafted
from partywall.lab.lab_server import Lab, LabConsole, open_lab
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


class Audience(NamedTuple):
    """Whoever the drill is played to."""

    say: Say
    console: LabConsole | None = None
    pause: Say = lambda text: None  # for someone to look at the console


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


def drill(fault: Fault, model: str, audience: Audience) -> DrillResult:
    say, console, pause = audience
    result = DrillResult(fault.name)
    say(f"\nThe fault, {fault.name}: {fault.summary}")
    if is_grafted(fault, model):
        say(f"  Model.      {GRAFT_NOTICE}")
    with (
        open_lab(fault, model, 0, REPLAY_SHARE, with_others=True, console=console) as lab,
        in_the_background(lab) as loop,
    ):
        cast = _cast_of(lab)
        pause("The server is up, and nothing has leaked yet.")
        if _cast_of(lab) != cast:
            raise SetupError(
                "the drill's model or one of its two tenants was changed, so the leak cannot be "
                "played; run it again, and leave them alone until the incident is open"
            )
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
        pause("The incident is open. A restore fails until the fault is mended, which comes next.")
        fault.mend()
        pause("The fault is mended. Restore the model in the console, or leave that to the drill.")
        is_stopped = lab.store.models.settings(model).quarantined
        problem = lab.server.admin.restore_model(model)["cause"] if is_stopped else None
        result.restored = problem is None
        say(f"  Restore.    The fault is mended; {problem or 'probes pass, and it serves again'}.")
        pause("This server is thrown away next.")
    return result


def _cast_of(lab: Lab) -> list[object]:
    """What a scenario needs, and someone at the console could change."""
    model = lab.store.models.settings(lab.model.name)
    return [model.preferred, model.quarantined, *lab.store.tenants.with_their_keys(list(lab.keys))]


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
