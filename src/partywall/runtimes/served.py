"""A model as tenants see it: one name, the runtimes that can serve it, and their quarantine."""

from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from partywall.errors import RequestError
from partywall.isolation.domain import Domain
from partywall.runtimes.protocol import Event, Generation, Runtime, State


class ServedModel:
    def __init__(self, name: str, runtimes: Mapping[str, Runtime]) -> None:
        """The runtimes are by role: "primary", and perhaps "fallback". Both are kept warm."""
        self.name = name
        self.runtimes = runtimes
        self.preferred = "primary"
        self.epoch = 0
        self.retest: dict[str, Any] | None = None  # how the latest one came out here
        # Quarantined here and now, and not yet known to be so in the store.
        self.tripped: set[str] = set()
        self._quarantined: Collection[str] = ()

    def is_contained(self, role: str) -> bool:
        return role in self._quarantined or role in self.tripped

    def state_of(self, role: str) -> State:
        return "quarantined" if self.is_contained(role) else self.runtimes[role].state

    @property
    def role(self) -> str:
        """Who gets new requests. Those under way end where they began."""
        roles = sorted(self.runtimes, key=lambda role: role != self.preferred)
        if self.state_of(roles[0]) == "starting":
            return roles[0]
        return next((role for role in roles if self.state_of(role) == "serving"), roles[0])

    @property
    def state(self) -> State:
        return self.state_of(self.role)

    def trip(self, role: str) -> None:
        self.tripped.add(role)
        self.runtimes[role].wipe()

    def set_quarantined(self, roles: Collection[str]) -> None:
        for role in self.runtimes.keys() & roles:
            if not self.is_contained(role):
                self.runtimes[role].wipe()
        self._quarantined = roles
        self.tripped.difference_update(roles)

    def require_serving(self, role: str) -> None:
        if (state := self.state_of(role)) != "serving":
            message = f"The model {self.name!r} is not serving: it is {state}."
            raise RequestError(message, status=503, code="model_unavailable")

    async def generate(
        self, role: str, domain: Domain, generation: Generation
    ) -> AsyncGenerator[Event, None]:
        """Nothing passes once the role is quarantined, but to the probes that may restore it."""
        async with aclosing(self.runtimes[role].generate(domain, generation)) as events:
            async for event in events:
                if not generation.probe and self.is_contained(role):
                    self.require_serving(role)
                yield event

    def describe(self) -> dict[str, Any]:
        statuses = {
            role: asdict(runtime.status()) | {"state": self.state_of(role)}
            for role, runtime in self.runtimes.items()
        }
        active = {"name": self.name, **statuses[self.role], "role": self.role}
        return active | {"roles": statuses, "retest": self.retest}
