"""Works out what is wrong from what gateways say of themselves, and what to do about each."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from partywall.console.gateway_view import GatewayView
from partywall.json_values import Json
from partywall.times import timestamp


class Problem(NamedTuple):
    # A caution is as the operator set it up, or passes by itself.
    level: Literal["problem", "caution"]
    kind: str
    text: str
    next: str
    model: str | None = None
    incident: str | None = None


def store_problem(cause: str) -> Problem:
    text = f"The store {cause}, so the ledger cannot be written and every request is refused."
    cure = "Check the database, and its disk. The gateway's log has the cause."
    return Problem("problem", "ledger", text, f"{cure} Service returns by itself.")


def problems_of_the_gateway(view: GatewayView) -> Iterator[Problem]:
    for incident in view.gate.closed_by:
        text = f"Every request is refused: incident {incident} is in the gateway itself."
        cure = "Mend or upgrade the gateway, and then restore the incident's model."
        yield Problem("problem", "gateway_closed", text, cure, incident=incident)
    if (latest := view.reloader and view.reloader.latest) and latest.cause:
        text = f"The config was refused at {timestamp(latest.time)}: {latest.cause}"
        cure = "The old one goes on serving, but a restart would fail. Mend the file, and reload."
        yield Problem("problem", "reload_refused", text, cure)
    for task in view.dead_tasks():
        text = f"The task “{task['name']}” died, and was started again: {task['cause']}."
        cure = f"Times: {task['count']}, last at {timestamp(task['time'])}. Please report it."
        yield Problem("problem", "task_died", text, f"{cure} A restart clears this.")
    if not view.sentinel.is_on:
        text = "The sentinel is off, so nothing is probing for leaks."
        yield Problem("caution", "sentinel_off", text, "Set `sentinel` in the config, and reload.")


def problems_of_a_model(model: Json, open_incidents: Sequence[Json]) -> Iterator[Problem]:
    name = model["name"]
    for role, status in model["roles"].items():
        runtime = f"The {role} runtime of {name} ({status['runtime']})"
        if status["state"] == "quarantined":
            ids = (i["id"] for i in open_incidents if (i["model"], i["role"]) == (name, role))
            yield _quarantine(model, runtime, next(ids, None))
            continue
        if status["state"] == "refused":
            cure = "Bring one of its replicas back, or stop draining it."
            cure = cure if status["replicas"] else "Reload the config, which loads it again."
            text = f"{runtime} is not serving: {status['cause']}."
            yield Problem("problem", "not_serving", text, cure, name)
        elif status["state"] == "starting":
            cure = "It serves once it has passed admission."
            yield Problem("caution", "starting", f"{runtime} is starting.", cure, name)
        yield from _problems_of_replicas(name, status)
        for spot in status.get("checks", {}).get("blind_spots", []):
            text = f"The sentinel of {name} ({spot['replica'] or role}) {spot['reason']}."
            cure = "Check that the engine still reports cache hits, and read the gateway's log."
            yield Problem("problem", "sentinel_blind", text, cure, name)
    for successor in (one for one in model["successors"] if one["state"] == "refused"):
        text = f"The new {successor['role']} runtime of {name} was refused: {successor['cause']}."
        cure = "The old one goes on serving. Mend the new one, or take it out of the config."
        yield Problem("problem", "successor_refused", text, cure, name)


def _quarantine(model: Json, runtime: str, incident: str | None) -> Problem:
    rest = ", and its requests are refused"
    if model["state"] == "serving":
        rest = f"; its {model['role']} ({model['runtime']}) serves"
    cure = "An operator stopped it. Restore it once it is sound."
    if incident:
        cure = "See who was exposed and tell them. Then mend the engine, and restore it."
    text = f"{runtime} is quarantined{rest}."
    return Problem("problem", "quarantined", text, cure, model["name"], incident)


def _problems_of_replicas(name: str, status: Json) -> Iterator[Problem]:
    in_use = [replica for replica in status["replicas"] if not replica["draining"]]
    for replica in (one for one in in_use if one["state"] == "refused"):
        text = f"The replica {replica['url']} of {name} is not serving: {replica['cause']}."
        cure = "Start or mend its engine, which is then tested by itself. If it is meant, drain it."
        yield Problem("problem", "replica_down", text, cure, name)
    bare = [
        one for one in in_use if (one["state"], one["protection"]) == ("serving", "partitioned")
    ]
    if urls := [one["url"] for one in bare if one.get("can_be_guarded")]:
        text = f"{name} is served without the guard, at {_some_of(urls)}."
        cure = "Run `pip install ./guard` in the engine's environment, and restart the engine."
        yield Problem("problem", "unguarded", text, cure, name)
    elif bare:
        text = f"{name} runs where there is no guard, so only probes would find a leak."
        cure = "For a check of every page, serve it on the embedded engine, or on a guarded one."
        yield Problem("caution", "unguarded", text, cure, name)


def _some_of(urls: Sequence[str]) -> str:
    return ", ".join(urls[:3]) + (f" and {len(urls) - 3} more" if urls[3:] else "")
