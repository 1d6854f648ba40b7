"""EngineThread is the only thread that touches a scheduler and its pool. Others send it commands.

Commands run between steps, so no page is ever released while the native side is using it.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable

from partywall.engine.chores import Chores
from partywall.engine.scheduler import Scheduler, StepError
from partywall.engine.sequence import Update
from partywall.errors import describe_without_content

Command = Callable[[Scheduler], object]

_IDLE_SECONDS = 1.0
# The gap between a caller's requests is not idle time.
_SECONDS_BEFORE_CHORES = 0.02
_log = logging.getLogger(__name__)


class EngineThread:
    def __init__(
        self,
        scheduler: Scheduler,
        deliver: Callable[[list[Update]], object],
        on_halt: Callable[[Exception], object],
    ) -> None:
        """Both callbacks run on the engine's thread. After `on_halt` it does nothing more."""
        self.chores = Chores()  # only commands may touch it
        self._scheduler = scheduler
        self._last_served = self._last_expired = 0.0
        self._deliver = deliver
        self._on_halt = on_halt
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._obey_commands():
                self._expire()
                self._work()
        except Exception as error:
            # The books can no longer be trusted, so the memory is wiped without them.
            self._scheduler.pool.memory.wipe_all()
            self._on_halt(error)

    def _obey_commands(self) -> bool:
        """Returns False when told to stop."""
        while (patience := self._patience()) or not self._commands.empty():
            try:
                command = self._commands.get(timeout=patience)
            except queue.Empty:
                if self.chores or not self._scheduler.idle:
                    break
                self._expire()
                self._scheduler.pool.memory.trim()
                continue
            if command is None:
                return False
            command(self._scheduler)
            self._scheduler.stalled = False
        return True

    def _expire(self) -> None:
        """Not at every step, since it looks at every tenant that has a page."""
        if time.monotonic() >= self._last_expired + _IDLE_SECONDS:
            self._last_expired = time.monotonic()
            self._scheduler.pool.expire()

    def _patience(self) -> float:
        """How long to wait for a command."""
        if self.chores.urgent:
            return 0
        if not self._scheduler.idle:
            return _SECONDS_BEFORE_CHORES if self._scheduler.stalled else 0
        if self.chores:
            return max(0, self._last_served + _SECONDS_BEFORE_CHORES - time.monotonic())
        return _IDLE_SECONDS

    def _work(self) -> None:
        if self._scheduler.idle:
            self.chores.step()
            return
        began = time.monotonic()
        self._step()
        self._last_served = time.monotonic()
        self.chores.earn(self._last_served - began)
        if self.chores.due:
            urgent = self.chores.urgent
            self.chores.step()
            self.chores.spend(0 if urgent else time.monotonic() - self._last_served)

    def _step(self) -> None:
        try:
            updates = self._scheduler.step()
        except StepError as error:
            _log.error("a step failed: %s", describe_without_content(error.__cause__ or error))
            updates = error.updates
        if updates:
            self._deliver(updates)
