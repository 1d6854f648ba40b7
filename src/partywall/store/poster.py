"""Poster owns one gateway's latest batches, which it signs and commits to the inbox.

A failover to an asynchronous standby loses the newest commits. The store then refuses the next
batch, and those before it are posted again. Any that are no longer here get a `lost` entry.
"""

import logging
import time
from collections import deque
from collections.abc import Sequence

from partywall.store import inbox
from partywall.store.database import SECONDS_OF_SILENCE, Database, StoreError
from partywall.store.inbox import Posting
from partywall.store.key_files import KeyInFile
from partywall.store.ledger import Entry
from partywall.store.usage import Charges

_MOST_BYTES_KEPT = 8 * 2**20
_log = logging.getLogger(__name__)


class Poster:
    def __init__(self, database: Database, key: KeyInFile) -> None:
        self._database = database
        self._key = key
        self._line = database.new_direct_line()
        self._kept: deque[Posting] = deque()
        self._bytes_kept = 0
        self._patience = SECONDS_OF_SILENCE

    def post(self, writer: str, number: int, entries: Sequence[Entry], charges: Charges) -> None:
        """After an error, try the same batch again."""
        posting = self._signed(writer, number, entries, charges, resumes=False)
        while not self._send(posting):
            self._make_up_for_losses(posting)
        self._keep(posting)
        if self._line:
            self._line.open()

    async def post_directly(
        self, writer: str, number: int, entries: Sequence[Entry], charges: Charges
    ) -> bool:
        """On the event loop, while all is well. Unless it returns True, use `post`."""
        if not (self._line and self._kept):  # the first use of the key may have to make it
            return False
        posting = self._signed(writer, number, entries, charges, resumes=False)
        if is_taken := await inbox.post_directly(self._line, posting, SECONDS_OF_SILENCE):
            self._keep(posting)
        return is_taken

    def post_for_another(
        self, writer: str, number: int, entries: Sequence[Entry], charges: Charges
    ) -> None:
        """For a gateway that has stopped. What became of its earlier batches is not known."""
        self._send(self._signed(writer, number, entries, charges, resumes=True))

    def _keep(self, posting: Posting) -> None:
        self._kept.append(posting)
        self._bytes_kept += len(posting.body)
        while self._bytes_kept > _MOST_BYTES_KEPT and len(self._kept) > 1:
            self._bytes_kept -= len(self._kept.popleft().body)

    def _make_up_for_losses(self, refused: Posting) -> None:
        writer = refused.writer
        held = inbox.last_batch_of(self._database, writer)
        oldest = (self._kept[0] if self._kept else refused).number
        lost = max(0, oldest - held - 1)
        _log.error(
            "the store has gone back in time: %d commits are made again, and %d are lost",
            refused.after - held - lost,
            lost,
        )
        if lost:  # this takes the number of the last of them
            entry = Entry("lost", {"writer": writer, "first": held + 1, "last": oldest - 1})
            self._send(self._signed(writer, oldest - 1, [entry], {}, resumes=True))
        for posting in self._kept:
            if posting.number > held:
                self._send(posting)

    def _signed(
        self, writer: str, number: int, entries: Sequence[Entry], charges: Charges, *, resumes: bool
    ) -> Posting:
        content = {"entries": [entry.line() for entry in entries], "charges": [*charges.items()]}
        return Posting.signed(self._key, writer=writer, number=number, resumes=resumes, **content)

    def _send(self, posting: Posting) -> bool:
        began = time.monotonic()
        try:
            is_taken = inbox.post(self._database, posting, self._patience)
        except StoreError:
            # A primary that waits for its standby keeps a process for each attempt that is given
            # up, so those must become rare.
            self._patience = max(SECONDS_OF_SILENCE, 2 * (time.monotonic() - began))
            raise
        self._patience = SECONDS_OF_SILENCE
        return is_taken
