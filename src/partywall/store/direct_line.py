"""DirectLine owns a connection to PostgreSQL that the event loop uses by itself.

It spares a commit the thread and the ORM, which cost more than the commit does. It mends nothing:
after any fault it is closed, and the caller takes the usual way.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

import psycopg
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn

from partywall.store.nodes import Nodes, WatchedConnection


class DirectLine:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._connection: WatchedConnection | None = None

    def open(self) -> None:
        """If it is not open, and can be. This blocks."""
        if self._connection is None:
            with suppress(psycopg.Error):
                self._connection = self._nodes.connect()

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    async def writes_a_row(self, statement: bytes, values: Sequence[bytes], seconds: float) -> bool:
        """True only once that is committed. After False, it may have been."""
        if (connection := self._connection) is None:
            return False
        has_written = False
        try:
            if connection.stay == self._nodes.stay:
                has_written = await _exchange(connection.pgconn, statement, values, seconds)
        except (psycopg.Error, TimeoutError):
            pass
        finally:
            if not has_written:
                self.close()
        return has_written


async def _exchange(
    link: PGconn, statement: bytes, values: Sequence[bytes], seconds: float
) -> bool:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    socket = link.socket
    link.send_query_params(statement, values)
    if link.flush():  # it is too large to go at once
        return False
    results: list[tuple[int, int]] = []
    # The row comes before the commit, whose own error would be a second result.
    async with asyncio.timeout(seconds):
        while True:
            while link.is_busy():
                loop.add_reader(socket, ready.set)
                try:
                    await ready.wait()
                finally:
                    loop.remove_reader(socket)  # before libpq can close it
                ready.clear()
                link.consume_input()
            if (result := link.get_result()) is None:
                return results == [(ExecStatus.TUPLES_OK, 1)]
            results.append((result.status, result.ntuples))
