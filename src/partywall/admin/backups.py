"""A backup is one zip file: the store as SQLite, the data folder's keys, and unwritten charges.

So one that was taken from either kind of database restores into either.
"""

import json
import os
import re
import shutil
import tempfile
import time
import zipfile
import zlib
from contextlib import closing, suppress
from pathlib import Path

from partywall.errors import ConflictError, SetupError
from partywall.json_values import Json, at
from partywall.store.copies import copy_rows, copy_to_a_folder, forget_what_was_running
from partywall.store.database import SQLITE_FILE, Database
from partywall.store.journal import SET_ASIDE
from partywall.store.key_files import LEDGER_KEY_FILE
from partywall.store.ledger_check import AlteredError, UnknownKeyError, check_ledger
from partywall.store.store import Store
from partywall.times import timestamp

_FORMAT = 1
_MANIFEST = "backup.json"
_KEPT_FILE = re.compile(r"\w+\.key|unwritten-\w+\.json")


def back_up(folder: Path, url: str | None, file: Path) -> Json:
    if file.exists():
        raise ConflictError(f"{file} exists; give a new name")
    # It may be the backup for an upgrade, and must not itself be that upgrade.
    with closing(Database(folder, url, create=False, upgrade=False)) as database:
        if not (folder / LEDGER_KEY_FILE).exists():
            raise SetupError(f"{folder} has no {LEDGER_KEY_FILE}; run this where a gateway runs")
        try:
            # Beside the file, so that it appears whole or not at all.
            with tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.name}-") as name:
                head = _gather(database, folder, Path(name))
                _pack(Path(name), file)
        except OSError as error:
            raise SetupError(f"cannot write {file}: {error.strerror}") from error
    return {"file": str(file), "head": head}


def _gather(database: Database, folder: Path, into: Path) -> str:
    """Returns the head of the copy's ledger."""
    # First, since a gateway that starts meanwhile moves these charges into the store.
    for path in [*folder.glob(SET_ASIDE.format("*")), *folder.glob("*.key")]:
        with suppress(FileNotFoundError):
            shutil.copy(path, into)
    manifest = {"format": _FORMAT, "taken": timestamp(time.time())}
    (into / _MANIFEST).write_text(json.dumps(manifest))
    copy_to_a_folder(database, into)
    with closing(Database(into)) as copy:
        forget_what_was_running(copy)
        # The last entries before the inbox are all that the original is sure to number alike.
        number, digest = Store(copy, into).ledger.head(with_the_inbox=False)
    return f"{number}:{digest}"


def _pack(folder: Path, file: Path) -> None:
    members = sorted(folder.iterdir())
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:  # only its owner reads it
        with zipfile.ZipFile(
            draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
        ) as archive:
            for path in members:
                archive.write(path, path.name)
        draft.flush()
        os.fsync(draft.fileno())
    Path(draft.name).replace(file)


def restore_from(file: Path, folder: Path, url: str | None) -> Json:
    """With `cause` if its ledger does not verify. After an error, the folder is still empty."""
    try:
        if folder.is_file() or any(one.name != "lost+found" for one in folder.glob("*")):
            raise ConflictError(f"{folder} is not empty; restore into a new folder, with --data")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as name:
            staged = Path(name)
            taken = _unpack(file, staged)
            cause = _bring_into_use(staged, url)
            for path in staged.iterdir():
                if _KEPT_FILE.fullmatch(path.name) or (path.name == SQLITE_FILE and not url):
                    path.chmod(0o600)
                    path.replace(folder / path.name)
    except OSError as error:
        raise SetupError(f"cannot restore {file} into {folder}: {error.strerror}") from error
    return {"taken": taken, "intact": cause is None, "cause": cause}


def _unpack(file: Path, into: Path) -> str:
    """Returns when it was taken."""
    try:
        with zipfile.ZipFile(file) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if at(manifest, "format") != _FORMAT:
                raise SetupError(f"{file} was written by a newer Partywall; upgrade this one")
            archive.extractall(
                into, [SQLITE_FILE, *filter(_KEPT_FILE.fullmatch, archive.namelist())]
            )
            return str(manifest["taken"])
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, RuntimeError):
        raise SetupError(f"{file} is damaged, or is not from `partywall backup`") from None


def _bring_into_use(staged: Path, url: str | None) -> str | None:
    with closing(Database(staged, create=False)) as database:
        store = Store(database, staged)
        store.ledger.append([])  # which chains what was in the inbox
        store.new_journal()  # which commits the unwritten charges
        cause = None
        try:
            check_ledger(store.ledger, [store.ledger.public_key], None)
        except UnknownKeyError:  # another gateway's, which `ledger verify --key` can be given
            pass
        except AlteredError as error:
            cause = str(error)
        if url:
            with closing(Database(staged, url)) as target:
                copy_rows(database, target)
    return cause
