"""A server's sockets. They are bound before a model is loaded, and listen only once it is ready."""

import errno
import socket
from collections.abc import Iterable

from partywall.errors import SetupError

BACKLOG = 2048
_ACCEPTS_IN_A_TURN = 16


def bind(host: str, port: int) -> socket.socket:
    """Done first, so that a port in use is found before a long download."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot listen on {host!r}: it is not a known host") from error
    listener = socket.socket(family, kind)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from error
    return listener


def listen(listener: socket.socket) -> None:
    try:
        listener.listen(BACKLOG)
    except OSError as error:
        host, port = listener.getsockname()[:2]
        raise _cannot_listen(host, port, error) from error


def with_duplicates(listeners: Iterable[socket.socket]) -> list[socket.socket]:
    """uvloop accepts one connection from each socket in a turn of its loop.

    A busy server's turns are long, so with one socket its backlog would fill and drop callers.
    """
    return [
        listener.dup() if number else listener
        for listener in listeners
        for number in range(_ACCEPTS_IN_A_TURN)
    ]


def _cannot_listen(host: str, port: int, error: OSError) -> SetupError:
    if error.errno == errno.EADDRINUSE:
        return SetupError(f"port {port} on {host} is already in use; choose another")
    return SetupError(f"cannot listen on {host} port {port}: {error.strerror}")


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def port_of(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])
