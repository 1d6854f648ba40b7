"""Makes an incident's page in a process of its own, so that a long ledger stalls no request."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from partywall.admin.exposure import exposure_report
from partywall.admin.incident_report import as_html, with_drafts
from partywall.store.store import open_store

_BYTES_PER_READ = 2**16
_CUT_SHORT = b"<h1>This report failed, and is incomplete. Run partywall incident report.</h1>"


async def page_of(folder: Path, database: str | None, incident: str) -> AsyncIterator[bytes]:
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, "-P", "-m", __name__]
    process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    assert process.stdin and process.stdout  # noqa: PT018
    try:
        # Not as arguments, which any user could read: the URL may hold a password.
        process.stdin.write(json.dumps([str(folder), database, incident]).encode())
        process.stdin.close()
        while data := await process.stdout.read(_BYTES_PER_READ):
            yield data
        if await process.wait():
            yield _CUT_SHORT
    finally:
        with suppress(ProcessLookupError):
            process.kill()


def _write_the_page() -> None:
    os.nice(5)
    folder, database, name = json.load(sys.stdin)
    with (
        open_store(Path(folder), database, create=False) as store,
        exposure_report(store, store.models.incident(name)) as report,
    ):
        sys.stdout.buffer.writelines(piece.encode() for piece in as_html(with_drafts(report)))


if __name__ == "__main__":
    _write_the_page()
