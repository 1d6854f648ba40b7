"""Plays a whole incident on a throwaway server, from the leak to the restoration."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from partywall.lab.fault import Fault
from partywall.lab.scenarios import BYSTANDER, SCENARIOS, VICTIM, Callers
from partywall.lab.server import Bench, lab_server
from partywall.store.models import Incident
from partywall.watch.exposure import Json, exposure_report
from partywall.watch.prober import Target
from partywall.watch.restore import restore
from partywall.watch.sentinel import QUICK, Lane

Result = TypeVar("Result")
Say = Callable[[str], object]

REPLAY_SHARE = 1.0
SENTINEL_SHARE = 0.95
_SECONDS_TO_CATCH = 60
_SECONDS_TO_PROBE = 600


@dataclass
class Outcome:
    name: str
    caught: bool = False
    seconds_to_quarantine: float | None = None
    detector: str | None = None
    report_is_complete: bool = False
    restored: bool = False


def _wait_for(find: Callable[[], Result], seconds: float) -> Result:
    deadline = time.monotonic() + seconds
    while not (found := find()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found


@contextmanager
def in_the_background(bench: Bench) -> Iterator[asyncio.AbstractEventLoop]:
    loops: list[asyncio.AbstractEventLoop] = []
    arguments = bench.listener, lambda: loops.append(asyncio.get_running_loop())
    (thread := threading.Thread(target=bench.server.run, args=arguments, daemon=True)).start()
    try:
        _wait_for(lambda: loops and bench.store.fleet.reports(), _SECONDS_TO_CATCH)
        yield loops[0]
    finally:
        bench.server.stop()
        thread.join()


def drill(fault: Fault, model: str, say: Say) -> Outcome:
    outcome = Outcome(fault.name)
    say(f"\nThe fault, {fault.name}: {fault.summary}")
    with (
        lab_server(fault, model, 0, REPLAY_SHARE, with_others=True) as bench,
        in_the_background(bench) as loop,
    ):
        callers = Callers(bench)
        SCENARIOS[fault.name](callers)
        say(f"  Leak.       A prompt of the {VICTIM}'s has reached the {BYSTANDER}.")
        _wait_for(lambda: not bench.faulty.is_replaying, _SECONDS_TO_CATCH)
        if not bench.models[model].is_contained("primary"):
            loop.call_soon_threadsafe(_send_the_sentinel, bench)
        if not (incidents := _wait_for(bench.store.models.incidents, _SECONDS_TO_CATCH)):
            say(f"  MISSED.     Nothing was found in {_SECONDS_TO_CATCH} seconds.")
            return outcome
        incident = incidents[0]
        outcome.caught, outcome.detector = True, incident.details["detector"]
        outcome.seconds_to_quarantine = seconds = round(incident.opened - callers.first_leak, 2)
        say(f"  Detection.  By {outcome.detector}: {incident.details['summary']}")
        say(f"  Quarantine. {seconds} seconds after the leak, as incident {incident.id}.")
        outcome.report_is_complete = _report(bench, incident, callers, say)

        served = bench.models[model]
        if served.state == "serving":
            callers.send(BYSTANDER, "Hello")
            say(f"  Switch.     Requests now go to the sound {served.role} runtime.")
        else:
            say("  Switch.     The fault is in the gateway, so no runtime is sound.")
        fault.active = False
        problem = restore(bench.store, model)
        outcome.restored = problem is None
        say(f"  Restore.    The fault is mended; {problem or 'probes pass, and it serves again'}.")
    return outcome


def _send_the_sentinel(bench: Bench) -> None:
    # The sound runtimes are probed once there is an incident.
    target = Target(bench.models[bench.model], "primary", None)
    bench.server.watch.patrol([Lane(QUICK, True, SENTINEL_SHARE)], only=target)


def _report(bench: Bench, incident: Incident, callers: Callers, say: Say) -> bool:
    def finished() -> Json:
        report = exposure_report(bench.store, incident)
        return report if report["others"]["finished"] else {}

    report = _wait_for(finished, _SECONDS_TO_PROBE) or exposure_report(bench.store, incident)
    results = report["others"]["results"]
    leaks = sum(result["verdict"] == "leak" for result in results)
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
