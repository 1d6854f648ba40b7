"""Nodes owns the choice of a PostgreSQL node, among those that a URL names.

All of a process's connections go to one node, so keys are never read from one while requests are
recorded on another. When that node falls silent or turns read-only, it is left: every connection
to it is given up, even in the middle of a wait, and the other nodes are tried first.

A connection has no state beyond its transaction, so PgBouncer may stand in for any node. When
an address comes to lead to another server, its connections are given up too.
"""

import math
import threading
import time
from contextlib import ExitStack
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from psycopg.abc import ConnDict, PQGen
from psycopg.conninfo import conninfo_attempts, make_conninfo

from partywall.errors import first_line
from partywall.store.database_url import parameters_in

Result = TypeVar("Result")

_DEFAULTS = {"connect_timeout": "2", "tcp_user_timeout": "5000"}
_SECONDS_TO_SAY_ITS_ROLE = 2


class Nodes:
    def __init__(self, url: str) -> None:
        self._parameters = _DEFAULTS | parameters_in(url)
        database = self._parameters.get("dbname", "that is the default")
        self.name = f"{database} at {self._parameters.get('host', 'localhost')}"
        self.stay = 0  # rises each time that the connections are given up
        self._current: str | None = None
        self._left: dict[str, int] = {}  # by address, the stay that ended there
        self._started: dict[str, object] = {}  # by address, when the server behind it started
        self._lock = threading.RLock()

    def new_engine(self) -> sa.Engine:
        engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=self.connect,
            hide_parameters=True,
            use_native_hstore=False,
            max_overflow=-1,  # the threads are the limit, and a request waits behind none of them
        )
        sa.event.listen(engine, "checkout", self._refuse_if_left)
        sa.event.listen(engine, "handle_error", self._leave_if_read_only)
        return engine

    def leave(self, stay: int) -> None:
        with self._lock:
            if stay == self.stay and self._current:
                self.stay += 1
                self._left[self._current] = self.stay
                self._current = None

    def notice_a_new_server(self, connection: "WatchedConnection", started: object) -> None:
        """PgBouncer leaves a transaction on the server where it began, even if that is frozen."""
        with self._lock:
            if self._current is None or connection.stay != self.stay:
                return
            if self._started.setdefault(self._current, started) != started:
                self._started[self._current] = started
                self.stay += 1
                connection.stay = self.stay

    def connect(self) -> "WatchedConnection":
        try:
            attempts = conninfo_attempts(self._parameters)
        except UnicodeError:
            raise psycopg.OperationalError("that cannot be a host's name") from None
        role = self._parameters.get("target_session_attrs")
        # A lone standby is let be, for the commands that only read.
        must_write = role == "read-write" or (role is None and len(attempts) > 1)
        failures = []
        for attempt in sorted(attempts, key=self._rank_of):
            try:
                connection = self._open(attempt, must_write)
            except psycopg.Error as error:
                if len(attempts) == 1:
                    raise
                failures.append(f"{_address_of(attempt)}: {first_line(error)}")
                continue
            with self._lock:
                if self._current != _address_of(attempt):
                    self.leave(self.stay)
                    self._current = _address_of(attempt)
                connection.stay = self.stay
            return connection
        raise psycopg.OperationalError("; ".join(failures))

    def _rank_of(self, attempt: ConnDict) -> int:
        address = _address_of(attempt)
        return -1 if address == self._current else self._left.get(address, 0)

    def _open(self, attempt: ConnDict, must_write: bool) -> "WatchedConnection":
        # libpq would believe the greeting, which PgBouncer repeats from before a promotion.
        asked = {"target_session_attrs": "any"} if must_write else {}
        # Transactions are begun by hand, which saves a round trip.
        connection = WatchedConnection.connect(
            make_conninfo("", **attempt | asked), autocommit=True, prepare_threshold=None
        )
        connection.nodes = self
        with ExitStack() as on_failure:
            on_failure.callback(connection.close)
            connection.patience = _SECONDS_TO_SAY_ITS_ROLE
            if must_write and connection.execute("SHOW transaction_read_only").fetchone() != (
                "off",
            ):
                raise psycopg.OperationalError("it is read-only")
            on_failure.pop_all()
        return connection

    def _refuse_if_left(self, connection: "WatchedConnection", *_: object) -> None:
        if connection.stay != self.stay:
            raise sa.exc.DisconnectionError  # the pool then makes another

    def _leave_if_read_only(self, context: sa.engine.ExceptionContext) -> None:
        if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
            context.is_disconnect = True
            self.leave(self.stay)


class WatchedConnection(psycopg.Connection[Any]):
    """A frozen server's kernel still answers TCP, so no timeout of libpq's would end a wait."""

    nodes: Nodes
    stay: int | None = None  # until its node is chosen
    patience = math.inf  # seconds, for each statement

    def wait(self, gen: PQGen[Result], *arguments: Any, **options: Any) -> Result:
        return super().wait(self._watching(gen), *arguments, **options)

    def _watching(self, exchange: PQGen[Result]) -> PQGen[Result]:
        deadline = time.monotonic() + self.patience
        try:
            wanted = next(exchange)
            while True:
                if not (ready := (yield wanted)):  # ten times a second, while it is silent
                    self._give_up_if_due(deadline)
                wanted = exchange.send(ready)
        except StopIteration as end:
            result: Result = end.value
            return result

    def _give_up_if_due(self, deadline: float) -> None:
        if time.monotonic() > deadline or self.stay not in (None, self.nodes.stay):
            if self.stay is not None:
                self.nodes.leave(self.stay)
            self.pgconn.finish()
            raise psycopg.OperationalError("it has stopped answering")


def _address_of(attempt: ConnDict) -> str:
    return f"{attempt.get('hostaddr') or attempt.get('host')} port {attempt.get('port') or 5432}"
