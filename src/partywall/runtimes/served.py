"""A model as tenants see it: one name, and the runtimes that can serve it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from partywall.runtimes.protocol import Runtime


class ServedModel:
    def __init__(self, name: str, runtimes: Mapping[str, Runtime]) -> None:
        """The runtimes are by role: "primary", and perhaps "fallback". Both are kept warm."""
        self.name = name
        self.runtimes = runtimes
        self.preferred = "primary"

    @property
    def role(self) -> str:
        """Who gets new requests. Those under way end where they began."""
        roles = sorted(self.runtimes, key=lambda role: role != self.preferred)
        if self.runtimes[roles[0]].state == "starting":
            return roles[0]
        return next((role for role in roles if self.runtimes[role].state == "serving"), roles[0])

    @property
    def runtime(self) -> Runtime:
        return self.runtimes[self.role]

    def describe(self) -> dict[str, Any]:
        statuses = {role: asdict(runtime.status()) for role, runtime in self.runtimes.items()}
        return {"name": self.name, **statuses[self.role], "role": self.role, "roles": statuses}
