"""Bulletins alerts the operator to what is no leak: replicas' health, quarantines and budgets."""

import asyncio
import time
from collections.abc import Mapping

from partywall.lifecycle.deployment import Place
from partywall.lifecycle.served_model import ServedModel
from partywall.money import Amount, amount_of, spelled
from partywall.runtimes.protocol import ReplicaStatus
from partywall.store.model_store import ModelSettings
from partywall.store.tenant_store import Tenant
from partywall.times import Month
from partywall.watch.alerts import Alerts

# A replica that misses one check of its health is not worth waking anyone for.
_SECONDS_DOWN = 5


class Bulletins:
    def __init__(self, models: Mapping[str, ServedModel], alerts: Alerts, gateway: str) -> None:
        self._models = models
        self._alerts = alerts
        self._gateway = gateway
        self._settings: Mapping[str, ModelSettings] | None = None
        self._down_since: dict[Place, float] = {}
        self._reported: set[Place] = set()

    def on_settings(self, settings: Mapping[str, ModelSettings]) -> None:
        known = settings if self._settings is None else self._settings
        self._settings = settings
        for name, now in settings.items():
            before = known.get(name) or ModelSettings(name)
            for role in now.quarantined.keys() - before.quarantined.keys():
                if now.quarantined[role] is None:  # an incident has an alert of its own
                    text = f"An operator has quarantined the {role} runtime of {name}."
                    event = f"{name} {role} {now.epoch}"
                    self._alerts.send_once(event, "model.quarantined", text, model=name, role=role)
            if before.quarantined and not now.quarantined:
                text = f"{name} passed its probes, and is restored."
                self._alerts.send_once(f"{name} {now.epoch}", "model.restored", text, model=name)

    def on_threshold(self, tenant: Tenant, month: Month, spent: Amount) -> None:
        budget = tenant.monthly_budget or "0"
        is_spent = spent >= amount_of(budget)
        text = f"The tenant {tenant.name} has spent {spelled(spent)} of its {budget} for {month}"
        self._alerts.send_once(
            f"{tenant.id} {month} {budget}",
            "budget.exhausted" if is_spent else "budget.warning",
            f"{text}, and its requests are refused." if is_spent else f"{text}.",
            tenant=tenant.name,
            month=str(month),
            spent=spelled(spent),
            monthly_budget=budget,
        )

    async def keep_watching_replicas(self) -> None:
        """Each gateway speaks for itself, since the fault may be on the way between the two."""
        while True:
            replicas = {
                (model.name, role, replica.url): replica
                for model in self._models.values()
                for role, deployment in model.deployments.items()
                for replica in deployment.runtime.status().replicas
                if not replica.draining
            }
            self._down_since = {p: t for p, t in self._down_since.items() if p in replicas}
            self._reported.intersection_update(replicas)
            for place, replica in replicas.items():
                self._follow(place, replica)
            await asyncio.sleep(1)

    def _follow(self, place: Place, replica: ReplicaStatus) -> None:
        if replica.state == "serving":
            self._down_since.pop(place, None)
            if place in self._reported:
                self._reported.remove(place)
                self._tell("replica.up", place, "is serving again")
        elif replica.state == "refused" and place not in self._reported:
            now = time.monotonic()
            if now >= self._down_since.setdefault(place, now) + _SECONDS_DOWN:
                self._reported.add(place)
                self._tell("replica.down", place, f"is not serving: {replica.cause}")

    def _tell(self, kind: str, place: Place, news: str) -> None:
        model, _, replica = place
        text = f"On {self._gateway}, the replica {replica} of {model} {news}."
        self._alerts.send(kind, text, model=model, replica=replica, gateway=self._gateway)
