"""ServedModel is the one owner of a model's state on a gateway.

It is told of findings and of the store's settings, moves each deployment by the table in
transitions.py, and returns the effects for watch/containment.py to carry out. Everything else only
asks it who may serve.

A state belongs to a role, and not to the deployment that fills it. A reload changes only who fills
the roles, and a ServedModel outlives its removal from the config. So no reload lifts a quarantine.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Literal

from partywall.errors import RequestError
from partywall.json_values import Json
from partywall.lifecycle.deployment import ROLES, Deployment, Finding, deployment_of
from partywall.lifecycle.transitions import Effect, State, Trigger, transition
from partywall.lifecycle.under_way import WorkUnderWay
from partywall.runtimes.job import Job
from partywall.runtimes.protocol import Health
from partywall.store.model_store import ModelSettings

# Health and quarantine together, as operators and tenants see them.
Availability = Health | Literal["quarantined"]
Effects = list[tuple[Deployment, Effect]]


class ServedModel:
    def __init__(self, name: str, deployments: Iterable[Deployment]) -> None:
        self.name = name
        self.created = int(time.time())
        # By role. Only these get new jobs, and a model that has been removed has none.
        self.deployments = {deployment.role: deployment for deployment in deployments}
        self.successors: dict[str, Deployment] = {}  # by role, until they can serve
        self.retiring: list[Deployment] = []  # until their work has ended
        self._states = dict.fromkeys(ROLES, State.ACTIVE)
        self._under_way = {role: WorkUnderWay() for role in ROLES}
        self._settings: ModelSettings | None = None
        self._findings: dict[str, Finding] = {}  # by role, while the store may not know of it
        self._retest: str | None = None  # names the latest that was asked of this gateway
        self._retesting: set[str] = set()  # the roles whose probes are still running
        self._retest_problem: str | None = None
        self._untested: list[str] = []  # the replicas that it could not reach

    # What a reload changes.

    def fill(self, role: str, deployment: Deployment | None) -> None:
        """At once. Whatever had the role, or was waiting for it, retires."""
        for before in (self.deployments.get(role), self.successors.pop(role, None)):
            if before is not deployment:
                self._retire(before)
        filled = self.deployments | {role: deployment}
        self.deployments = {name: one for name in ROLES if (one := filled.get(name))}
        if self._states[role] is State.ON_TRIAL:
            self._retest_problem = f"a reload changed its {role} during the probes; try again"

    def fill_when_ready(self, role: str, deployment: Deployment) -> None:
        """Until `promote_successors` finds that it can serve, the one that has the role goes on."""
        if role not in self.deployments:
            self.fill(role, deployment)
            return
        if (waiting := self.successors.pop(role, None)) is not deployment:
            self._retire(waiting)
        if deployment is not self.deployments[role]:
            self.successors[role] = deployment

    def promote_successors(self) -> None:
        for role, successor in list(self.successors.items()):
            # In a quarantine nothing serves, and it is the new one that a restore must probe.
            if successor.can_take_over or self._states[role] is not State.ACTIVE:
                self.fill(role, successor)

    def _retire(self, deployment: Deployment | None) -> None:
        if deployment:
            deployment.is_retired = True
            self.retiring.append(deployment)

    # What changes the state.

    def on_finding(self, finding: Finding) -> Effects:
        role = finding.target.deployment.role
        before = self._states[role]
        self._findings.setdefault(role, finding)
        effects = self._move(role, Trigger.FINDING)
        if before is State.ON_TRIAL:
            self._retest_problem = f"{finding.detector}: {finding.summary}"
        return effects

    def on_settings(self, settings: ModelSettings) -> Effects:
        # A retest that was asked for before this gateway started has nobody waiting for it.
        before = self._settings or settings
        self._settings = settings
        effects = []
        for role in ROLES:
            stopped = role in settings.quarantined
            trigger = Trigger.STORE_SAYS_QUARANTINED if stopped else Trigger.STORE_SAYS_ACTIVE
            effects += self._move(role, trigger)
        if settings.retest not in (None, before.retest):
            self._retest = settings.retest
            self._retest_problem = None
            self._untested = []
            for role in self.deployments:
                effects += self._move(role, Trigger.RETEST_ASKED)
            self._retesting = {one.role for one, effect in effects if effect is Effect.START_RETEST}
        return effects

    def on_saved(self, finding: Finding) -> Effects:
        """A gateway that was cut off from the store may have missed the whole quarantine."""
        role = finding.target.deployment.role
        if self._findings.get(role) is finding:
            self._move(role, Trigger.SAVED)
        return self.on_settings(self.settings)

    def on_retest_ended(self, role: str, problem: str | None, untested: Sequence[str] = ()) -> None:
        """This only gives the restore its answer. The deployment stays quarantined."""
        self._retesting.discard(role)
        self._untested = [*self._untested, *untested]
        self._retest_problem = self._retest_problem or problem

    def _move(self, role: str, trigger: Trigger) -> Effects:
        self._states[role], effects = transition(self._states[role], trigger)
        if self._states[role] is not State.ACTIVE:
            self._under_way[role].end_all()
        if self._states[role] not in (State.TRIPPED, State.RELAPSED):
            self._findings.pop(role, None)
        return [(one, effect) for effect in effects for one in self._subjects_of(effect, role)]

    def _subjects_of(self, effect: Effect, role: str) -> list[Deployment]:
        if effect is Effect.OPEN_INCIDENT:
            return [self._findings[role].target.deployment]
        if effect is Effect.START_RETEST:
            return [self.deployments[role]] if role in self.deployments else []
        return [deployment for deployment in self.running() if deployment.role == role]

    # What only reads it.

    @property
    def settings(self) -> ModelSettings:
        return self._settings or ModelSettings(self.name)

    def running(self) -> list[Deployment]:
        return [*self.deployments.values(), *self.successors.values(), *self.retiring]

    def state_of(self, role: str) -> State:
        return self._states[role]

    def finding_in(self, role: str) -> Finding:
        """The one behind an OPEN_INCIDENT."""
        return self._findings[role]

    def availability_of(self, role: str) -> Availability:
        active = self._states[role] is State.ACTIVE
        return self.deployments[role].runtime.health if active else "quarantined"

    @property
    def role(self) -> str:
        """The role that gets new jobs. Those under way end where they began."""
        preferred = self.settings.preferred
        first, *others = sorted(self.deployments, key=lambda role: role != preferred)
        if not others or self.availability_of(first) in ("starting", "serving"):
            return first
        return next((role for role in others if self.availability_of(role) == "serving"), first)

    @property
    def availability(self) -> Availability:
        return self.availability_of(self.role)

    def require_serving(self, role: str) -> None:
        if (availability := self.availability_of(role)) != "serving":
            raise self._unavailable(availability)

    def require_active_for(self, job: Job) -> None:
        """Raises RequestError if it is quarantined. Poor health does not end a job under way."""
        if self._states[job.role] is not State.ACTIVE and not job.probe:
            raise self._unavailable()

    @contextmanager
    def until_quarantined(self, job: Job) -> Iterator[None]:
        """A quarantine ends the block at once, with a RequestError. Probes are let be."""
        self.require_active_for(job)
        work = self._under_way[job.role]
        with (
            deployment_of(job).uses,
            nullcontext() if job.probe else work.including_this_task(self._unavailable),
        ):
            yield

    def _unavailable(self, availability: Availability = "quarantined") -> RequestError:
        message = f"The model {self.name!r} is not serving: it is {availability}."
        return RequestError(message, status=503, code="model_unavailable")

    def describe(self) -> Json:
        """As `model list --json` shows it. A restore reads the retest's result from here."""
        statuses = {
            role: asdict(deployment.runtime.status())
            | {"state": self.availability_of(role), "task": deployment.task}
            for role, deployment in self.deployments.items()
        }
        retest = {
            "token": self._retest,
            "problem": self._retest_problem,
            "untested": self._untested,
        }
        return {
            "name": self.name,
            **(statuses[self.role] | {"role": self.role} if statuses else self._as_removed()),
            "roles": statuses,
            "drained_by_hand": self.settings.draining,
            "successors": list(map(_describe_successor, self.successors.values())),
            "retiring": list(map(_describe_retiring, self.retiring)),
            "retest_begun": self._retest,
            "retest": retest if self._retest and not self._retesting else None,
        }

    def _as_removed(self) -> Json:
        last = asdict(self.retiring[-1].runtime.status())
        return last | {"state": "draining", "cause": None, "replicas": [], "role": None}


def _describe_successor(deployment: Deployment) -> Json:
    status = deployment.runtime.status()
    state = "starting" if status.state == "serving" else status.state
    return {
        "role": deployment.role,
        "runtime": status.runtime,
        "state": state,
        "cause": status.cause,
    }


def _describe_retiring(deployment: Deployment) -> Json:
    status = deployment.runtime.status()
    return {
        "role": deployment.role,
        "runtime": status.runtime,
        "replicas": [replica.url for replica in status.replicas],
        "under_way": deployment.uses.count,
    }
