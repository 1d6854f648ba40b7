"""Runtime is the gateway's only view of whatever runs a model.

A runtime knows whether it is able to serve. It knows nothing of quarantine, quotas or the ledger.
"""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from partywall.runtimes.events import Events, Protection, Shape
from partywall.runtimes.job import Job
from partywall.supervisor import Supervisor

Health = Literal["starting", "serving", "refused"]
# In a split, one engine reads the prompt and another writes the reply.
Role = Literal["whole", "prefill", "decode"]


class Violation(NamedTuple):
    """An isolation check that has failed inside an engine."""

    summary: str  # in fixed text
    replica: str | None = None
    shape: Shape | None = None  # of the request, as far as it is known


OnViolation = Callable[[Violation], object]


@dataclass(frozen=True, slots=True)
class ReplicaStatus:
    url: str
    state: Health
    cause: str | None
    warnings: list[str]
    reuses: bool  # its cache
    started: float  # or else when it was admitted; 0 until then
    protection: Protection = "partitioned"
    guard: str | None = None  # its version
    noise: float | None = None  # None: it cannot re-score
    on_trial: bool = False  # it is up, but has yet to pass a retest that it missed
    draining: bool = False  # it gets no new request of a tenant's
    under_way: int = 0  # tenants' requests, from this gateway
    cache_block: int | None = None  # the tokens that it caches at a time, if it says
    admitted_by: str | None = None  # the gateway that ran its admission
    role: Role | None = None  # in a split
    can_be_guarded: bool = False  # there is a guard for this engine and task


@dataclass(frozen=True, slots=True)
class RuntimeStatus:
    """For the operator. A tenant is told only the context."""

    runtime: str
    state: Health
    context: int  # the most tokens that a prompt and its completion may have together
    cause: str | None = None
    replicas: Sequence[ReplicaStatus] = ()
    protection: Protection = "partitioned"  # that of its weakest serving replica
    builds: Sequence[str] = ()


def build_name(*facts: object) -> str:
    """Only facts that outlast a restart may go in, or an exposure report would stop at one."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


class CachePolicy(Protocol):
    """A tenant's settings. A new secret means that what was cached under the old one must go."""

    @property
    def cache_secret(self) -> bytes: ...
    @property
    def cache_reserve(self) -> int: ...


class Runtime(Protocol):
    def running(
        self, tasks: Supervisor, on_violation: OnViolation
    ) -> AbstractAsyncContextManager[None]:
        """It takes jobs only within this."""

    def generate(self, job: Job) -> Events:
        """Raises RequestError; for bad input, before the first delta. Closing it cancels."""

    @property
    def health(self) -> Health:
        """The state in `status`, but cheap enough to ask for every request."""

    @property
    def builds(self) -> Sequence[str]:
        """A name for each engine, version and model that it runs. A restart does not change it."""

    def status(self) -> RuntimeStatus: ...

    def hold_back(self, replicas: Collection[str]) -> None:
        """Until the next call, these get only probes."""

    def drain(self, engines: Collection[str]) -> None:
        """Until the next call, these get no new request of a tenant's, whatever the config says."""

    def set_tenants(self, tenants: Mapping[str, CachePolicy]) -> None: ...

    def wipe(self) -> None:
        """Ends what is under way, and erases what is cached, as far as this runtime can."""
