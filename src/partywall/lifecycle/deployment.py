"""A deployment is one runtime of one model: the unit that is checked, quarantined and restored."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from partywall.config import ModelConfig, ReplaySetting, roles_of
from partywall.errors import SetupError
from partywall.isolation.pool import PagePool
from partywall.json_values import Json
from partywall.lifecycle.under_way import Uses
from partywall.runtimes.events import Shape
from partywall.runtimes.job import Job
from partywall.runtimes.pooling_params import Task
from partywall.runtimes.protocol import ReplicaStatus, Runtime
from partywall.verification.verifier import Verifier

ROLES = ("primary", "fallback")
Place = tuple[str, str, str | None]  # a model, a role and a replica


@dataclass(eq=False)
class Deployment:
    model: str
    role: str  # one of ROLES
    runtime: Runtime
    verifier: Verifier | None = None
    replay: ReplaySetting = 0  # which replies the verifier is given
    pool: PagePool | None = None  # for the console and the metrics to look at
    config: ModelConfig | None = None  # its own table, with no fallback
    task: Task = "generate"
    created: float = field(default_factory=lambda: time.time())  # so that a test can step it
    uses: Uses = field(default_factory=Uses)
    is_retired: bool = False  # a reload has removed or replaced it

    @property
    def can_take_over(self) -> bool:
        """Not while replicas are being admitted, or the first would get the load of them all."""
        status = self.runtime.status()
        return status.state == "serving" and all(r.state != "starting" for r in status.replicas)

    def targets(self) -> list["Target"]:
        urls = [replica.url for replica in self.runtime.status().replicas]
        return [Target(self, url) for url in urls] or [Target(self, None)]

    def serving_targets(self) -> list["Target"]:
        """With one look at the runtime, however many ranks it has."""
        status = self.runtime.status()
        if not status.replicas:
            return [Target(self, None)] if status.state == "serving" else []
        return [Target(self, one.url) for one in status.replicas if one.state == "serving"]


def check_tasks(name: str, config: ModelConfig, deployments: Iterable[Deployment]) -> None:
    """Raises SetupError. An embedded model's task is known only once it has been loaded."""
    tasks = {one.role: one.task for one in deployments if one.model == name}
    task = tasks["primary"]
    for role, table in roles_of(config).items():
        if table.task not in (None, tasks[role]):
            raise SetupError(f"the checkpoint of {name} can only {tasks[role]}; remove task")
    if tasks.get("fallback", task) != task:
        fallback = tasks["fallback"]
        raise SetupError(f"the task of {name} is {task}, and that of its fallback is {fallback}")
    if task == "generate" and config.price and config.price.output is None:
        example = '{ input = "1.40", output = "4.40" }'
        raise SetupError(f"{name} generates tokens, so its price should be like {example}")
    if task != "generate" and config.run_shape:
        raise SetupError(f"{name} is an encoder, which answers in one shape; remove run_shape")


@dataclass(frozen=True, slots=True, kw_only=True)
class RoutedJob(Job):
    """A job ends, and is checked, on the deployment that it began on, whatever a reload does."""

    deployment: Deployment = field(repr=False, compare=False)


def deployment_of(job: Job) -> Deployment:
    assert isinstance(job, RoutedJob)
    return job.deployment


class Target(NamedTuple):
    """One engine of a deployment, at which probes can be aimed."""

    deployment: Deployment
    replica: str | None  # None: the embedded engine

    @property
    def place(self) -> Place:
        """A key that does not keep a retired runtime in memory."""
        return (self.deployment.model, self.deployment.role, self.replica)

    @property
    def is_gone(self) -> bool:
        """After a reload, or once its engine has turned out to have ranks."""
        return self.deployment.is_retired or (self.replica is not None and self._status() is None)

    @property
    def is_serving(self) -> bool:
        """As far as its health goes."""
        if self.replica is None:
            return self.deployment.runtime.health == "serving"
        replica = self._status()
        return replica is not None and replica.state == "serving"

    @property
    def is_on_trial(self) -> bool:
        replica = self._status()
        return replica is not None and replica.on_trial

    @property
    def takes_probes(self) -> bool:
        return self.is_serving or self.is_on_trial

    @property
    def cache_block(self) -> int | None:
        replica = self._status()
        return replica.cache_block if replica else None

    @property
    def reuses_its_cache(self) -> bool:
        """Beside another gateway, llama.cpp's cache is rightly never hit."""
        replica = self._status()
        return replica is None or replica.reuses

    def _status(self) -> ReplicaStatus | None:
        replicas = self.deployment.runtime.status().replicas
        return next((one for one in replicas if one.url == self.replica), None)


class Suspicion(NamedTuple):
    """A reply that differed from its re-scoring. Alone, it proves nothing."""

    target: Target
    tenant: str | None  # None: the sentinel
    request: str
    shape: Shape
    checks: int  # how many of the deployment's replies have been checked so far


@dataclass(frozen=True)
class Finding:
    """Evidence that an engine does not keep tenants apart. It holds no tenant's text."""

    target: Target
    detector: str  # "violation", "replay", or a probe's name
    summary: str
    evidence: Json = field(default_factory=dict)
