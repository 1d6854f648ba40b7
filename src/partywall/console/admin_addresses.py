"""Each gateway leaves its admin address in the data folder, for `reload` and `status` to find.

It holds a lock on that file while it runs. So the key is never sent to a port that a gateway had
before it was killed, and that anything may have now.
"""

import fcntl
import json
import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from partywall.errors import SetupError

_log = logging.getLogger(__name__)


class AdminAddress(NamedTuple):
    url: str
    config: str  # the file that the gateway reads


@contextmanager
def advertised(data: Path, address: AdminAddress) -> Iterator[None]:
    path = _folder_in(data) / urlsplit(address.url).netloc
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("w"))
            stack.callback(path.unlink, missing_ok=True)
            print(json.dumps(address._asdict()), file=file, flush=True)
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:  # a data folder may be read-only
            _log.warning("`partywall reload` will need --admin-url: %s: %s", path, error.strerror)
        yield


def urls_of_gateways(data: Path, config: Path | None) -> list[str]:
    """Of those on this machine, and if a config is given, that read it. Raises SetupError."""
    if not (addresses := _addresses_in(data)):
        raise SetupError(f"no gateway on this machine is using {data}; give --data or --admin-url")
    wanted = config and config.resolve()
    urls = [one.url for one in addresses if wanted in (None, Path(one.config).resolve())]
    if not urls:
        raise SetupError(f"no running gateway reads {config}; one reads {addresses[0].config}")
    return urls


def _addresses_in(data: Path) -> list[AdminAddress]:
    addresses = []
    for path in sorted(_folder_in(data).glob("*")):
        with suppress(OSError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                addresses.append(AdminAddress(**json.load(file)))
    return addresses


def _folder_in(data: Path) -> Path:
    # Machines may share a data folder, and each has its own loopback.
    return data / "admin-ports" / socket.gethostname()
