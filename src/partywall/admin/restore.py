"""Has every gateway retest a quarantined model, and lifts the quarantine if all of them pass it."""

import time
from typing import TYPE_CHECKING

from partywall.errors import ConflictError
from partywall.json_values import Json
from partywall.lifecycle.descriptions import replicas_of

if TYPE_CHECKING:  # a command's help takes its default from here, and should not wait for an ORM
    from partywall.store.store import Store

SECONDS_TO_RESTORE = 3600

_SECONDS_TO_BEGIN = 20
_SECONDS_BETWEEN_POLLS = 0.2


def gateways_serving(store: "Store", name: str) -> dict[str, Json]:
    """With what each says of the model. Not those that have removed it, and only drain it."""
    return {gateway: view for gateway, view in store.fleet.views_of(name).items() if view["roles"]}


class Restore:
    """Raises SetupError if the model cannot be retested, or not in time."""

    def __init__(self, store: "Store", name: str, seconds: float) -> None:
        if not (quarantined := store.models.settings(name).quarantined):
            raise ConflictError(f"{name} is not quarantined")
        views = gateways_serving(store, name)
        self._asked = set(views)
        if not self._asked:
            raise ConflictError(
                f"no running server has {name}, so it cannot be probed; start one first"
            )
        if removed := set(quarantined).difference(*(view["roles"] for view in views.values())):
            raise ConflictError(
                f"the {removed.pop()} of {name} is quarantined, and no running server has one, so "
                "it cannot be probed; put one in the config first"
            )
        self._store = store
        self._name = name
        self._seconds = seconds
        self._began = time.monotonic()
        self._token = store.models.ask_for_retest(name)
        self._tested = store.models.settings(name)

    def wait(self) -> Json:
        while (result := self.poll()) is None:
            time.sleep(_SECONDS_BETWEEN_POLLS)
        return result

    def poll(self) -> Json | None:
        """As `model restore --json` shows it, once it has ended."""
        name = self._name
        answers = self._answers()
        for gateway, answer in answers.items():
            if answer["problem"]:
                cause = f"on {gateway}, {answer['problem']}"
                return {"name": name, "restored": False, "cause": cause, "untested": []}
        if not (waiting := self._asked - answers.keys()):
            down = {url for one in answers.values() for url in one.get("untested", [])}
            untested = sorted(down | self._removed_culprits())
            self._store.models.restore(name, self._tested, untested)
            return {"name": name, "restored": True, "cause": None, "untested": untested}
        if self._store.models.settings(name).retest != self._token:
            raise ConflictError(f"another restore of {name} has taken over")
        if time.monotonic() > self._began + self._seconds:
            raise ConflictError(
                f"{min(waiting)} has not finished probing {name} in {self._seconds:g} seconds, so "
                "it stays quarantined; try again with a longer --timeout"
            )
        return None

    def _removed_culprits(self) -> set[str]:
        """Or else a faulty replica could be taken out for the restore, and then put back."""
        incidents = (one for one in self._store.models.incidents() if not one.closed)
        culprits = {one.details["replica"] for one in incidents if one.model == self._name}
        views = gateways_serving(self._store, self._name).values()
        return culprits - {None, *(one["url"] for view in views for one in replicas_of(view))}

    def _answers(self) -> dict[str, Json]:
        """From each gateway that has finished."""
        views = gateways_serving(self._store, self._name)
        if gone := self._asked - views.keys():
            raise ConflictError(
                f"{gone.pop()} stopped while it was probing {self._name}; try again"
            )
        if time.monotonic() > self._began + _SECONDS_TO_BEGIN:
            for gateway in self._asked:
                # A gateway of an earlier release does not say.
                if views[gateway].get("retest_begun", self._token) != self._token:
                    raise ConflictError(f"{gateway} is not probing {self._name}; try again")
        retests = {gateway: view["retest"] or {} for gateway, view in views.items()}
        return {gateway: one for gateway, one in retests.items() if one.get("token") == self._token}


def describe_restore(result: Json) -> str:
    if not result["restored"]:
        return f"{result['name']} stays quarantined: {result['cause']}"
    later = (f" {url} is away, and will be probed before it serves." for url in result["untested"])
    return f"{result['name']} passed, and is restored.{''.join(later)}"
