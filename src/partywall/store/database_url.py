"""Reads a PostgreSQL URL, in libpq's forms and SQLAlchemy's, into libpq's parameters.

No error quotes a value: in a URL with a mistake, any part may be a piece of the password.
"""

import re
from urllib.parse import parse_qsl, unquote

from psycopg import pq

from partywall.errors import SetupError

# A password may hold a bare @ or a bare /, but not both.
_URL = re.compile(
    r"postgres(?:ql)?(?:\+psycopg)?://(?:(?P<who>[^/]*|[^:/@]*:[^@]*)@)?"
    r"(?P<hosts>[^/?@]*)(?:/(?P<dbname>[^?@]*))?(?:\?(?P<query>.*))?"
)
_HOST = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^]:[]*))(?::(?P<port>.*))?")
_BARE_IPV6 = re.compile(r"[0-9a-fA-F]*(:[0-9a-fA-F.]*){2,}(%\w+)?")


def parameters_in(url: str) -> dict[str, str]:
    """`host` and `port` are lists with commas. What is left out, libpq takes from PG* variables."""
    parts = _URL.fullmatch(url.strip())
    if parts is None or "\0" in unquote(url):
        raise _bad("write an @ in a password or a name as %40, and a / as %2F")
    user, _, password = (parts["who"] or "").partition(":")
    named = {"user": user, "password": password, "dbname": parts["dbname"] or ""}
    query = parse_qsl(parts["query"] or "", keep_blank_values=True)
    known = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
    for number, (name, _) in enumerate(query, 1):
        if name not in known:
            raise _bad(f"parameter {number} after the ? is not one of libpq's")
    parameters = {name: unquote(value) for name, value in named.items()} | dict(query)

    hosts = [_host_and_port(unquote(one)) for one in parts["hosts"].split(",")]
    if listed := ",".join(value for name, value in query if name == "host"):
        shared = hosts[0][1] if len(hosts) == 1 else ""
        hosts = [_host_in_a_query(one, shared) for one in listed.split(",")]
    ports = ",".join(value for name, value in query if name == "port").split(",")
    if not any(ports):
        ports = [port for _, port in hosts]
    if not all(re.fullmatch("[0-9]{1,5}", p) and 0 < int(p) < 2**16 for p in ports if p):
        raise _bad("a port is a number from 1 to 65535, and an IPv6 address goes in [brackets]")
    parameters["host"] = ",".join(host for host, _ in hosts)
    parameters["port"] = ",".join(ports) if any(ports) else ""
    if parameters["host"] and len(ports) not in (1, len(hosts)):
        raise _bad("give one port, or one for each host")
    return {name: value for name, value in parameters.items() if value}


def _host_and_port(text: str) -> tuple[str, str]:
    if (parts := _HOST.fullmatch(text.strip())) is None:
        raise _bad("an IPv6 address goes in [brackets], and its port after them")
    return parts["ipv6"] or parts["name"], parts["port"] or ""


def _host_in_a_query(text: str, shared_port: str) -> tuple[str, str]:
    is_whole = text.startswith("/") and ":" not in text
    host, port = (text, "") if is_whole or _BARE_IPV6.fullmatch(text) else _host_and_port(text)
    return host, port or shared_port


def _bad(cure: str) -> SetupError:
    return SetupError(f"database is not a URL like postgresql://user@host:5432/name: {cure}")
