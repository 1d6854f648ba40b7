"""RunningDeployments starts each deployment's runtime, and stops it once a retired one has drained.

It is the only owner of a runtime's `running` context.
"""

import asyncio
import gc
import logging
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from weakref import WeakSet

from partywall.lifecycle.deployment import Deployment
from partywall.lifecycle.served_model import ServedModel
from partywall.runtimes.protocol import Runtime, Violation
from partywall.supervisor import Supervisor

_SECONDS_BETWEEN_LOOKS = 0.2
_MOST_COLLECTIONS = 7  # the last is after an hour
_log = logging.getLogger(__name__)


class RunningDeployments:
    def __init__(
        self,
        models: Mapping[str, ServedModel],
        tasks: Supervisor,
        on_violation: Callable[[Deployment, Violation], object],
        on_stopped: Callable[[Deployment], object],
    ) -> None:
        self._models = models
        self._tasks = tasks
        self._on_violation = on_violation
        self._on_stopped = on_stopped
        self._contexts: dict[Deployment, AsyncExitStack] = {}
        self._reloaded = asyncio.Event()
        self._stopped: WeakSet[Runtime] = WeakSet()
        self._freeing: asyncio.Task[None] | None = None

    async def start(self, deployment: Deployment) -> None:
        context = AsyncExitStack()
        on_violation = partial(self._on_violation, deployment)
        await context.enter_async_context(deployment.runtime.running(self._tasks, on_violation))
        self._contexts[deployment] = context

    async def stop(self, deployment: Deployment) -> None:
        if context := self._contexts.pop(deployment, None):
            await context.aclose()
        self._on_stopped(deployment)
        self._stopped.add(deployment.runtime)
        self.free_soon()

    async def stop_all(self) -> None:
        while self._contexts:
            await self._contexts.popitem()[1].aclose()

    def note_a_reload(self) -> None:
        self._reloaded.set()

    async def keep_handing_over(self) -> None:
        """Gives each successor its role once it can serve, and stops what has drained."""
        while True:
            self._reloaded.clear()
            while any(model.successors or model.retiring for model in self._models.values()):
                await self._hand_over()
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            await self._reloaded.wait()

    def free_now(self) -> None:
        """Before a load, which may need the room."""
        if self._stopped:
            _collect_everything()

    def free_soon(self) -> None:
        if self._freeing:
            self._freeing.cancel()
        self._freeing = self._tasks.start("freeing memory", self._free)

    async def _hand_over(self) -> None:
        for model in list(self._models.values()):
            model.promote_successors()
            for deployment in [one for one in model.retiring if not one.uses.count]:
                await self.stop(deployment)
                model.retiring.remove(deployment)
                _log.warning("the former %s of %s has drained", deployment.role, model.name)

    async def _free(self) -> None:
        """A reply that is being read slowly, say, may refer to a stopped runtime for a while."""
        for attempt in range(_MOST_COLLECTIONS):
            await asyncio.sleep(4**attempt)
            _collect_everything()
            if not self._stopped:
                return


def _collect_everything() -> None:
    """A runtime is full of cycles, and `serve` has frozen those that it started with."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
