"""EngineCore owns the engine's thread, the only one that touches a scheduler and its pool.

Other threads send it commands. These run between steps, so no page is ever released while the
back end is using it. After any error but a failed step, it wipes the cache and does nothing more.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable

from partywall.engine.background import BackgroundQueue, BackgroundWork
from partywall.engine.scheduler import Scheduler, StepError
from partywall.engine.sequence import SequenceOutput
from partywall.errors import describe_without_content

Command = Callable[[Scheduler], object]

_IDLE_SECONDS = 1.0
# The gap between a caller's requests is not idle time.
_SECONDS_BEFORE_IDLE = 0.02
_log = logging.getLogger(__name__)


class EngineCore:
    """The loop that steps the scheduler, and fits background work in between."""

    def __init__(
        self,
        scheduler: Scheduler,
        deliver: Callable[[list[SequenceOutput]], object],
        on_halt: Callable[[Exception], object],
    ) -> None:
        """Starts the thread. Both callbacks run on it."""
        self._scheduler = scheduler
        self._background = BackgroundQueue()
        self._stalled = False  # whether the last step found nothing that could run
        self._last_served = 0.0
        self._last_expired = 0.0
        self._deliver = deliver
        self._on_halt = on_halt
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def wake(self) -> None:
        """For when a sequence that could not run has become ready."""
        self.send(lambda _: None)

    def add_background_work(self, tenant: str, work: BackgroundWork, *, urgent: bool) -> None:
        self.send(lambda _: self._background.add(tenant, work, urgent=urgent))

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._obey_commands():
                self._expire()
                self._work()
        except Exception as error:
            # The pool's records can no longer be trusted, so the memory is wiped without them.
            self._scheduler.wipe_all()
            self._on_halt(error)

    def _obey_commands(self) -> bool:
        """Returns True when there is work to do, and False when told to stop."""
        while (timeout := self._seconds_to_wait()) or not self._commands.empty():
            try:
                command = self._commands.get(timeout=timeout)
            except queue.Empty:
                if self._background or not self._scheduler.idle:
                    break
                self._expire()
                self._scheduler.pool.memory.trim()
                continue
            if command is None:
                return False
            command(self._scheduler)
            self._stalled = False
        return True

    def _expire(self) -> None:
        """Not at every step, since it looks at every tenant that has a page."""
        if time.monotonic() >= self._last_expired + _IDLE_SECONDS:
            self._last_expired = time.monotonic()
            self._scheduler.pool.expire()

    def _seconds_to_wait(self) -> float:
        if self._background.urgent:
            return 0
        if not self._scheduler.idle:
            return _SECONDS_BEFORE_IDLE if self._stalled else 0
        if self._background:
            return max(0, self._last_served + _SECONDS_BEFORE_IDLE - time.monotonic())
        return _IDLE_SECONDS

    def _work(self) -> None:
        if self._scheduler.idle:
            self._background.step()
            return
        began = time.monotonic()
        self._step()
        self._last_served = time.monotonic()
        self._background.earn(self._last_served - began)
        if self._background.due:
            urgent = self._background.urgent
            self._background.step()
            self._background.spend(0 if urgent else time.monotonic() - self._last_served)

    def _step(self) -> None:
        try:
            outputs = self._scheduler.step()
        except StepError as error:
            _log.error("a step failed: %s", describe_without_content(error.__cause__ or error))
            outputs = error.outputs
        self._stalled = outputs is None
        if outputs:
            self._deliver(outputs)
