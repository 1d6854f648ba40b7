"""Reads what gateways publish of their models, which is `ServedModel.describe`.

It imports no runtime, so that a command that uses it starts quickly.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from partywall.json_values import Json


def engine_of(replica: str) -> str:
    """Its URL in the config, which the ranks of one engine share."""
    return replica.partition("#")[0]


def serving_instead(model: Json, role: str) -> Json:
    """For an incident's details: what takes the requests of a role that is quarantined."""
    for other, status in model["roles"].items():
        if other != role and status["state"] == "serving":
            return {"serving_instead": {"role": other, "runtime": status["runtime"]}}
    return {}


def replicas_of(model: Json) -> Iterator[Json]:
    return (replica for status in model["roles"].values() for replica in status["replicas"])


def without_passing_counts(described: Any) -> Any:
    """What is worth a write to the store. A count under way is, only where a drain waits for it."""
    if isinstance(described, list):
        return list(map(without_passing_counts, described))
    if not isinstance(described, dict):
        return described
    kept = {key: without_passing_counts(value) for key, value in described.items()}
    kept.pop("checks", None)
    return kept | {"under_way": None} if kept.get("draining") is False else kept


class FleetLoad:
    """What all the gateways together have on each replica, under any model's name."""

    def __init__(self, models: Iterable[Json]) -> None:
        self._under_way: Counter[str] = Counter()
        self._in_use: set[str] = set()
        for model in models:
            # A gateway of an earlier release says none of this, and drains nothing.
            for replica in replicas_of(model):
                self._under_way[replica["url"]] += replica.get("under_way", 0)
                if replica.get("under_way") or not replica.get("draining"):
                    self._in_use.add(engine_of(replica["url"]))
            for retiring in model.get("retiring", []):
                self._in_use.update(map(engine_of, retiring["replicas"]))

    def added_to(self, model: Json) -> Json:
        """Each replica gets the fleet's `under_way`, and `drained` if its engine may be stopped."""
        roles = {role: self._added_to_role(status) for role, status in model["roles"].items()}
        return model | {
            "roles": roles,
            "replicas": roles.get(model["role"], {}).get("replicas", []),
        }

    def _added_to_role(self, status: Json) -> Json:
        return status | {"replicas": list(map(self._added_to_replica, status["replicas"]))}

    def _added_to_replica(self, replica: Json) -> Json:
        url = replica["url"]
        drained = engine_of(url) not in self._in_use
        return replica | {"under_way": self._under_way[url], "drained": drained}


def drain_of(replica: Json) -> str | None:
    """In words, for a replica that has been through `FleetLoad`."""
    if not replica.get("draining"):
        return None
    if replica["drained"]:
        return "drained"
    if replica["under_way"]:
        return f"draining, with {replica['under_way']} under way"
    return "draining, but another gateway, model or rank still uses its engine"


def retirement_of(retiring: Json) -> str:
    was = f"its former {retiring['role']} ({retiring['runtime']})"
    return f"{was} is draining, with {retiring['under_way']} requests and checks under way"


def describe_reload(result: Json) -> str:
    gateway = result["gateway"]
    if result["cause"]:
        return f"{gateway} refused the config, and goes on with the old one: {result['cause']}"
    changes = "".join(f"\n  {change['change']}" for change in result["changes"])
    return f"{gateway} reloaded its config{f':{changes}' if changes else '; nothing had changed.'}"


def succession_of(successor: Json) -> str:
    cause = f": {successor['cause']}" if successor["cause"] else ""
    new = f"its new {successor['role']} ({successor['runtime']})"
    return f"the old runtime serves until {new} can, which is {successor['state']}{cause}"
