"""WireFormat is what differs between APIs: URLs, headers, and the shapes of bodies and replies."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from yarl import URL

from partywall.audit.calls import BEARER, Call, Reply
from partywall.json_values import Json


class WireRequest(NamedTuple):
    url: URL
    body: Json | None
    headers: Mapping[str, str] = {}


class WireFormat:
    name: ClassVar[str]

    def __init__(self, model: str = "") -> None:
        self.model = model

    def base_of(self, url: URL) -> URL:
        """From a URL as people paste it. Raises ValueError, in words that do not quote it."""
        raise NotImplementedError

    def key_headers(self, base: URL) -> tuple[str, ...]:
        """Those that may carry a key, likeliest first."""
        return (BEARER,)

    def url_advice(self, base: URL) -> str:
        """What to check when nothing answers there."""
        raise NotImplementedError

    def request(self, base: URL, call: Call) -> WireRequest | None:
        """None if this API has no such route or field."""
        raise NotImplementedError

    def absorb(self, reply: Reply, document: Any) -> bool:
        """Adds a whole reply, or one event of a stream. Returns whether it held any text."""
        raise NotImplementedError


def with_path(url: URL, path: str) -> URL:
    return url.with_path(path, encoded=True, keep_query=True)


def below(base: URL, path: str) -> URL:
    """A path with a leading slash starts at the server's root."""
    path, _, query = path.partition("?")
    start = base.raw_path.rstrip("/")
    whole = start.removesuffix("/v1") + path if path.startswith("/") else f"{start}/{path}"
    return with_path(base, whole).extend_query(query)
