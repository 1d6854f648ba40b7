"""Whom an audit talks to, from what its user typed. No error here quotes a URL or a key."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from yarl import URL

from partywall.audit.calls import Account
from partywall.audit.wire_formats import WIRE_FORMATS
from partywall.audit.wire_formats.wire_format import WireFormat
from partywall.errors import SetupError


@dataclass(frozen=True)
class AuditTarget:
    urls: dict[Account, URL] = field(repr=False)
    keys: dict[Account, str] = field(repr=False)
    wire_format: WireFormat
    proxy: URL | None = field(repr=False)

    @property
    def shown(self) -> str:
        # A query may hold a secret.
        return " and ".join(dict.fromkeys(str(url.with_query(None)) for url in self.urls.values()))

    @property
    def shown_proxy(self) -> str | None:
        return str(self.proxy.origin()) if self.proxy else None


def fingerprint(key: str) -> str:
    """The same in every audit. It is slow to compute, since a test server's key may be a word."""
    digest = hashlib.scrypt(key.encode(), salt=b"partywall audit key", n=2**14, r=8, p=1, dklen=6)
    return digest.hex()


def make_target(
    base_url: str,
    base_url_b: str | None,
    keys: Mapping[str, str],
    *,
    model: str,
    api: str = "openai",
    proxy: str | None = None,
) -> AuditTarget:
    """The keys are A's and B's, under the names by which their owner knows them."""
    format_class = WIRE_FORMATS.get(str(api).strip().lower().replace("_", "-"))
    if format_class is None:
        raise SetupError(f"there is no API {api!r}; there are {', '.join(WIRE_FORMATS)}")
    wire_format = format_class(model)
    urls: dict[Account, URL] = {"A": _base(base_url, "--base-url", wire_format)}
    urls["B"] = _base(base_url_b, "--base-url-b", wire_format) if base_url_b else urls["A"]
    for name, key in keys.items():
        if not key.strip():
            raise SetupError(f"{name} is not set; the audit needs a key for each of two accounts")
        if not (key.strip().isascii() and key.strip().isprintable()):
            raise SetupError(f"{name} has a character that a key cannot have")
    key_a, key_b = (key.strip() for key in keys.values())
    if key_a == key_b:
        raise SetupError(f"{' and '.join(keys)} are the same key; use two accounts")
    through = None if proxy is None else _proxy(proxy)
    return AuditTarget(urls, {"A": key_a, "B": key_b}, wire_format, through)


def _url(text: str, option: str) -> URL:
    try:
        url = URL(text.strip())
    except ValueError:
        raise SetupError(f"{option} is not a URL") from None
    if url.scheme not in ("http", "https") or not url.host:
        raise SetupError(f"{option} must start with http:// or https://, and name a host")
    return url


def _base(text: str, option: str, wire_format: WireFormat) -> URL:
    url = _url(text, option)
    if url.user or url.password:
        raise SetupError(f"{option} must hold no credentials; the two keys are all that is sent")
    try:
        return wire_format.base_of(url)
    except ValueError as error:
        raise SetupError(f"{option} {error}") from None


def _proxy(text: str) -> URL:
    address = text.strip() if "://" in text else f"http://{text.strip()}"
    # Otherwise part of a password would be taken for the host, and be contacted and shown.
    if set(address.partition("://")[2].rstrip("/")) & set("/?#"):
        raise SetupError("--proxy can have no path; in a password, write / ? # as %2F %3F %23")
    url = _url(address, "--proxy")
    if not f"{url.user}{url.password}".isascii() or ":" in (url.user or ""):
        raise SetupError("--proxy has a character that its credentials cannot have")
    return url
