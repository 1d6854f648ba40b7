"""Runs a heavy operation in a process of its own, so that a long ledger stalls no request.

Its result goes to a file first. So a failure is a plain error, and a slow reader holds nothing up.
"""

import asyncio
import json
import logging
import os
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NamedTuple

from partywall import errors
from partywall.admin.operations import OPERATIONS
from partywall.admin.operations.inputs import checked
from partywall.admin.operations.operation import JSON, Document, Operation
from partywall.admin.service import AdminService, open_admin
from partywall.config import Config
from partywall.json_values import Json
from partywall.store.changes import Actor

_KINDS = {
    kind.__name__: kind
    for kind in (errors.NotFoundError, errors.ConflictError, errors.UnavailableError)
}
_log = logging.getLogger(__name__)


class Spooled(NamedTuple):
    file: IO[bytes]  # for the receiver to close
    media_type: str
    filename: str | None
    notes: list[str]


class ProcessesApart:
    def __init__(self, at_once: int) -> None:
        self._places = asyncio.Semaphore(at_once)

    async def run(
        self, admin: AdminService, operation: Operation, fields: Mapping[str, object]
    ) -> Spooled:
        """Raises SetupError."""
        checked(operation.takes, fields)  # a process is slow to say no
        # Not as arguments, which any user could read: the database's URL may hold a password.
        task = json.dumps([*admin.whereabouts(), operation.name, fields]).encode()
        async with self._places:
            with ExitStack() as on_failure:
                try:
                    file = on_failure.enter_context(tempfile.TemporaryFile())
                    said = await _run_the_process(task, file)
                except OSError as error:
                    raise errors.UnavailableError(f"it could not run: {error.strerror}") from error
                _raise_any_error_in(said)
                on_failure.pop_all()
        return Spooled(file, **said)


async def _run_the_process(task: bytes, file: IO[bytes]) -> Json:
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, "-P", "-m", __name__, str(file.fileno())]
    process = await asyncio.create_subprocess_exec(
        *command, stdin=pipe, stdout=pipe, pass_fds=[file.fileno()]
    )
    try:
        output, _ = await process.communicate(task)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    said: Json = json.loads(output) if output else {"failure": f"status {process.returncode}"}
    return said


def _raise_any_error_in(said: Json) -> None:
    if "failure" in said:
        _log.error("an operation failed in its process: %s", said["failure"])
        raise errors.UnavailableError("it failed, and the gateway's log says where")
    if "field" in said:
        raise errors.InvalidFieldError(said["field"], said["reason"])
    if "error" in said:
        raise _KINDS.get(said["kind"], errors.SetupError)(said["error"])


def _work(file: IO[str]) -> Json:
    folder, database, actor, name, fields = json.load(sys.stdin)
    with open_admin(
        Path(folder), Config.model_validate({"database": database}), Actor(actor)
    ) as admin:
        result = OPERATIONS[name].answer(admin, fields)
        document = result if isinstance(result, Document) else Document(JSON, [json.dumps(result)])
        file.writelines(document.pieces)
    return {name: getattr(document, name) for name in Spooled._fields[1:]}


def _main() -> Json:
    os.nice(5)
    try:
        with os.fdopen(int(sys.argv[1]), "w", encoding="utf-8", newline="") as file:
            return _work(file)
    except errors.InvalidFieldError as error:
        return {"field": error.field, "reason": error.reason}
    except errors.SetupError as error:
        kinds = (name for name, kind in _KINDS.items() if isinstance(error, kind))
        return {"error": str(error), "kind": next(kinds, "")}
    except Exception as error:
        return {"failure": errors.describe_without_content(error)}


if __name__ == "__main__":
    print(json.dumps(_main()))
