"""Trials gives a replica that missed a restore the same retest, whenever it is back.

The store names such a replica as it was known then. Its engine may since have turned out to have
ranks, or have lost them, so a name stands for every replica that has come of it.
"""

import asyncio
from contextlib import suppress
from functools import partial

from partywall.errors import SetupError
from partywall.lifecycle.deployment import Target
from partywall.lifecycle.descriptions import engine_of
from partywall.lifecycle.served_model import ServedModel
from partywall.lifecycle.transitions import State
from partywall.store.model_store import ModelStore
from partywall.supervisor import Supervisor
from partywall.watch.alerts import Alerts
from partywall.watch.retest import Retester

_SECONDS_BETWEEN_TRIALS = 120


class Trials:
    def __init__(
        self, store: ModelStore, retester: Retester, alerts: Alerts, tasks: Supervisor
    ) -> None:
        self._store = store
        self._retester = retester
        self._alerts = alerts
        self._tasks = tasks
        self._running: dict[str, dict[str, asyncio.Task[None]]] = {}  # by model and replica

    def follow(self, model: ServedModel) -> None:
        """Keeps one for each replica that the model's settings hold back."""
        running = self._running.setdefault(model.name, {})
        untested = model.settings.untested
        for replica in running.keys() - untested:
            running.pop(replica).cancel()
        for replica in untested.keys() - running:
            work = partial(self._keep_trying, model, replica)
            on_death = self._alerts.watch_has_stopped
            running[replica] = self._tasks.start("trying a replica", work, on_death)

    async def _keep_trying(self, model: ServedModel, replica: str) -> None:
        while True:
            await asyncio.sleep(1)
            with suppress(SetupError):  # the tenant cache logs it
                if problem := await self._try(model, replica):
                    text = f"{replica} is back, but stays out of {model.name}: {problem}"
                    self._alerts.send("replica.failed", text, model=model.name)
                    await asyncio.sleep(_SECONDS_BETWEEN_TRIALS)

    async def _try(self, model: ServedModel, replica: str) -> str | None:
        """Returns what is wrong with it, if it could be probed and has failed."""
        tested = model.settings
        targets = _targets_named(replica, model)
        active = all(model.state_of(one.deployment.role) is State.ACTIVE for one in targets)
        if not (targets and active and all(target.takes_probes for target in targets)):
            return None
        names = tested.untested[replica]
        incidents = await asyncio.to_thread(list, map(self._store.incident, names))
        for target in targets:
            if problem := await self._retester.problem_with(target, incidents):
                return None if target.is_gone else problem
        if targets == _targets_named(replica, model):
            await asyncio.to_thread(self._store.clear_replica, model.name, replica, tested)
        return None


def _targets_named(replica: str, model: ServedModel) -> list[Target]:
    targets = [target for one in model.deployments.values() for target in one.targets()]
    exactly = [target for target in targets if target.replica == replica]
    return exactly or [one for one in targets if engine_of(one.replica or "") == engine_of(replica)]
