"""Reloader reads a gateway's config again, and applies all of it or none.

All that can fail comes first, and changes nothing that serves: reading, loading and starting. The
commit that follows cannot fail and never waits, so no request sees a part of it.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from partywall.config import Config, KnownBad, ModelConfig
from partywall.errors import SetupError, describe_without_content
from partywall.json_values import Json
from partywall.lifecycle.config_changes import (
    Change,
    ModelRole,
    QuarantinedEngines,
    Tables,
    changed_models,
    changed_settings,
    tables_in,
    until_replaced,
)
from partywall.lifecycle.config_source import ConfigReading, ConfigSource
from partywall.lifecycle.deployment import Deployment, check_tasks
from partywall.lifecycle.running_deployments import RunningDeployments
from partywall.lifecycle.served_model import ServedModel

_log = logging.getLogger(__name__)


class DeploymentLoader(Protocol):
    def can_keep(self, deployment: Deployment, config: ModelConfig) -> bool:
        """Whether `adjust` would do, so that it needs no new runtime."""

    def adjust(
        self, deployment: Deployment, config: ModelConfig, known_bad: Sequence[KnownBad]
    ) -> None:
        """Only to a config that its runtime can take. It cannot fail."""

    def load_all(self, tables: Tables, known_bad: Sequence[KnownBad]) -> list[Deployment]:
        """Blocks. Raises SetupError, and then holds on to none of them."""

    def release(self, deployment: Deployment) -> None: ...

    def record_pools(self) -> None:
        """Blocks."""


class Origin(NamedTuple):
    """Where a gateway's config and models came from."""

    source: ConfigSource
    reading: ConfigReading
    loader: DeploymentLoader


class ReloadResult(NamedTuple):
    changes: Sequence[Change]
    cause: str | None  # of its refusal
    time: float

    @property
    def outcome(self) -> str:
        return "refused" if self.cause else "applied"

    def to_json(self) -> Json:
        changes = [change._asdict() for change in self.changes]
        return {"outcome": self.outcome, "cause": self.cause, "changes": changes}


class Reloader:
    def __init__(
        self,
        origin: Origin,
        models: dict[str, ServedModel],
        running: RunningDeployments,
        on_applied: Callable[[Config], object],
        on_result: Callable[[ReloadResult], object],
    ) -> None:
        """`on_applied` is part of the commit. It must bring new deployments under the store."""
        self.latest: ReloadResult | None = None
        self.outcomes = Counter(applied=0, refused=0)
        self._source, self._reading, self._loader = origin
        self._models = models
        self._running = running
        self._on_applied = on_applied
        self._on_result = on_result
        self._quarantined = QuarantinedEngines(models, tables_in(self._reading.config))
        self._asked = asyncio.Event()
        self._next: asyncio.Future[ReloadResult] | None = None

    def ask(self) -> asyncio.Future[ReloadResult]:
        """All who ask during one reload share the next, which reads the file after they asked."""
        if self._next is None:
            self._next = asyncio.get_running_loop().create_future()
            self._asked.set()
        return asyncio.shield(self._next)

    async def keep_reloading(self) -> None:
        while await self._asked.wait():
            self._asked.clear()
            answer = self._next
            self._next = None
            assert answer is not None
            try:
                answer.set_result(await self._reload())
            finally:
                answer.cancel()

    async def _reload(self) -> ReloadResult:
        try:
            reading = await asyncio.to_thread(self._source.read_again, self._reading)
            changes = changed_settings(self._reading.config, reading.config)
            kept, built = await self._prepare(reading)
        except SetupError as error:
            cause = str(error)
        except Exception as error:
            cause = f"it failed with {describe_without_content(error)}"
        else:
            changes += self._commit(reading, kept, built)
            listed = "; ".join(change.change for change in changes)
            _log.warning("the config was reloaded: %s", listed or "nothing had changed")
            return self._conclude(ReloadResult(changes, None, time.time()))
        _log.error("the new config is refused, and the old one goes on serving: %s", cause)
        return self._conclude(ReloadResult([], cause, time.time()))

    def _conclude(self, result: ReloadResult) -> ReloadResult:
        self.latest = result
        self.outcomes[result.outcome] += 1
        self._on_result(result)
        return result

    async def _prepare(self, reading: ConfigReading) -> tuple[list[Deployment], list[Deployment]]:
        """Returns the deployments that stay, and the new ones, which have been started."""
        old = tables_in(self._reading.config)
        new = tables_in(reading.config)
        self._quarantined.require_none_moved(old, new)
        kept = {place: one for place in new if (one := self._one_to_keep(place, new[place]))}
        lacking = {place: table for place, table in new.items() if place not in kept}
        known_bad = reading.config.known_bad
        if lacking:
            self._running.free_now()
        built: list[Deployment] = []
        try:
            built = await asyncio.to_thread(self._loader.load_all, lacking, known_bad)
            for name, config in reading.config.models.items():
                check_tasks(name, config, [*kept.values(), *built])
            await asyncio.to_thread(self._source.require_unchanged, reading)
            for deployment in built:
                await self._running.start(deployment)
            # Loading may have taken minutes.
            self._quarantined.require_none_moved(old, new)
            if replaced := [one.model for one in kept.values() if one.is_retired]:
                raise SetupError(f"{replaced[0]} changed its runtime meanwhile; reload again")
        except Exception:
            for deployment in built:
                await self._running.stop(deployment)
            self._running.free_soon()  # and what was half loaded
            raise
        return list(kept.values()), built

    def _one_to_keep(self, place: ModelRole, table: ModelConfig) -> Deployment | None:
        name, role = place
        model = self._models.get(name) or ServedModel(name, [])
        candidates = filter(None, (model.successors.get(role), model.deployments.get(role)))
        return next((one for one in candidates if self._loader.can_keep(one, table)), None)

    def _commit(
        self, reading: ConfigReading, kept: list[Deployment], built: list[Deployment]
    ) -> list[Change]:
        old = tables_in(self._reading.config)
        new = tables_in(reading.config)
        known_bad = reading.config.known_bad
        self._reading = reading
        self._quarantined.note(new)
        for name, role in old.keys() - new:
            self._models[name].fill(role, None)
        for deployment in kept + built:
            name = deployment.model
            model = self._models.setdefault(name, ServedModel(name, []))
            model.fill_when_ready(deployment.role, deployment)
            table = new[name, deployment.role]
            self._loader.adjust(deployment, table, known_bad)
            outgoing = model.deployments[deployment.role]
            if outgoing is not deployment and outgoing.config:
                self._loader.adjust(outgoing, until_replaced(outgoing.config, table), known_bad)
        self._on_applied(reading.config)
        for model in self._models.values():
            model.promote_successors()
        self._running.note_a_reload()
        return list(changed_models(old, new, {(one.model, one.role) for one in built}))
