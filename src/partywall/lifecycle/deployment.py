"""A deployment is one runtime of one model: the unit that is checked, quarantined and restored."""

from dataclasses import dataclass, field
from typing import NamedTuple

from partywall.config import ReplaySetting
from partywall.isolation.pool import PagePool
from partywall.json_values import Json
from partywall.runtimes.events import Shape
from partywall.runtimes.protocol import Runtime
from partywall.verification.verifier import Verifier


@dataclass(frozen=True, eq=False)
class Deployment:
    model: str
    role: str  # "primary" or "fallback"
    runtime: Runtime
    verifier: Verifier | None = None
    replay: ReplaySetting = 0  # which replies the verifier is given
    pool: PagePool | None = None  # for the console and the metrics to look at

    def serving_targets(self) -> list["Target"]:
        status = self.runtime.status()
        if not status.replicas:
            return [Target(self, None)] if status.state == "serving" else []
        return [Target(self, one.url) for one in status.replicas if one.state == "serving"]


class Target(NamedTuple):
    """One engine of a deployment, at which probes can be aimed."""

    deployment: Deployment
    replica: str | None  # None: the embedded engine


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
