"""A deployment is one runtime of one model: the unit that is checked, quarantined and restored."""

from dataclasses import dataclass, field
from typing import NamedTuple

from partywall.config import ReplaySetting
from partywall.isolation.pool import PagePool
from partywall.json_values import Json
from partywall.runtimes.events import Shape
from partywall.runtimes.protocol import ReplicaStatus, Runtime
from partywall.verification.verifier import Verifier


@dataclass(frozen=True, eq=False)
class Deployment:
    model: str
    role: str  # "primary" or "fallback"
    runtime: Runtime
    verifier: Verifier | None = None
    replay: ReplaySetting = 0  # which replies the verifier is given
    pool: PagePool | None = None  # for the console and the metrics to look at

    def targets(self) -> list["Target"]:
        urls = [replica.url for replica in self.runtime.status().replicas]
        return [Target(self, url) for url in urls] or [Target(self, None)]


class Target(NamedTuple):
    """One engine of a deployment, at which probes can be aimed."""

    deployment: Deployment
    replica: str | None  # None: the embedded engine

    @property
    def is_serving(self) -> bool:
        """As far as its health goes."""
        replica = self._status()
        return (replica.state if replica else self.deployment.runtime.health) == "serving"

    @property
    def takes_probes(self) -> bool:
        replica = self._status()
        return self.is_serving or (replica is not None and replica.on_trial)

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
