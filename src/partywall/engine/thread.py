"""EngineThread is the only thread that touches a scheduler and its pool. Others send it commands.

Commands run between steps, so no page is ever released while the native side is using it.
"""

import logging
import queue
import threading
from collections.abc import Callable

from partywall.engine.scheduler import Scheduler, StepError
from partywall.engine.sequence import Update
from partywall.errors import describe_without_content
from partywall.isolation.errors import IsolationError

Command = Callable[[Scheduler], object]

_IDLE_SECONDS = 1.0
_log = logging.getLogger(__name__)


class EngineThread:
    def __init__(
        self,
        scheduler: Scheduler,
        deliver: Callable[[list[Update]], object],
        on_halt: Callable[[str], object],
    ) -> None:
        """Both callbacks run on the engine's thread. After `on_halt` it does nothing more."""
        self._scheduler = scheduler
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
                self._scheduler.pool.expire()
                if not self._scheduler.idle:
                    self._step()
        except Exception as error:
            # The books can no longer be trusted, so the memory is wiped without them.
            self._scheduler.pool.memory.wipe_all()
            checked = isinstance(error, IsolationError)
            self._on_halt(str(error) if checked else describe_without_content(error))

    def _obey_commands(self) -> bool:
        """Returns False when told to stop."""
        while self._scheduler.idle or not self._commands.empty():
            try:
                command = self._commands.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                self._scheduler.pool.expire()
                self._scheduler.pool.memory.trim()
                continue
            if command is None:
                return False
            command(self._scheduler)
        return True

    def _step(self) -> None:
        try:
            updates = self._scheduler.step()
        except StepError as error:
            _log.error("a step failed: %s", describe_without_content(error.__cause__ or error))
            updates = error.updates
        if updates:
            self._deliver(updates)
