"""Exchange is one HTTP request, and the connection on which its answer goes."""

import asyncio
import time
from contextlib import AbstractContextManager
from dataclasses import field

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Send

from partywall.values import immutable

# Keys in a request's scope: its Caller, if its API key was accepted; more for the access log; and
# once a small body has all arrived, a future that ends when the connection is lost.
AUTHENTICATED = "partywall.authenticated"
FACTS = "partywall.facts"
ARRIVED = "partywall.arrived"
IGNORED_HEADER = "partywall-ignored"

# By then the job has been sent on, and setting up a watch delays nothing.
_SECONDS_UNTIL_WATCHED = 0.001


@immutable
class Exchange:
    request: Request
    send: Send
    request_id: str  # ours: one that a caller chose could be another's too
    key: str | None = field(repr=False)
    arrived: float = field(default_factory=lambda: time.monotonic())  # so that a test can step it
    headers: dict[str, str] = field(default_factory=dict)  # for its response, even an error

    def note(self, **facts: object) -> None:
        """For the access log. They must hold nothing that the caller wrote."""
        self.request.scope.get(FACTS, {}).update(facts)

    def pass_over(self, names: str) -> None:
        """Tells the caller of fields that had no effect."""
        earlier = self.headers.get(IGNORED_HEADER, "")
        self.headers[IGNORED_HEADER] = f"{earlier}, {names}" if earlier else names

    def until_disconnect(self) -> AbstractContextManager[None]:
        """If the caller leaves, cancels what is inside and raises ClientDisconnect.

        Every wait in a tenant's line belongs inside this, or callers who have left pile up there.
        The body must have been read already.
        """
        return _DisconnectWatch(self.request.receive, self.request.scope.get(ARRIVED))


class _DisconnectWatch:
    """It cancels one block, and not the task around it, in the way that asyncio.timeout does."""

    def __init__(self, receive: Receive, lost: asyncio.Future[None] | None) -> None:
        """With `lost`, it needs no task of its own."""
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._receive = receive
        self._lost = lost
        self._is_inside = True
        self._has_cancelled = False

    def __enter__(self) -> None:
        self._cancellations = self._task.cancelling()
        if self._lost:
            self._lost.add_done_callback(self._cancel)
            return
        timer = self._task.get_loop().call_later(_SECONDS_UNTIL_WATCHED, self._begin)
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] = timer

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_inside = False
        if self._lost:
            self._lost.remove_done_callback(self._cancel)
        else:
            self._watcher.cancel()
        is_the_only_cause = self._has_cancelled and self._task.uncancel() <= self._cancellations
        if is_the_only_cause and kind is asyncio.CancelledError:
            raise ClientDisconnect from None

    def _begin(self) -> None:
        self._watcher = self._task.get_loop().create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    def _cancel(self, *_: object) -> None:
        if self._is_inside:
            self._has_cancelled = self._task.cancel()
