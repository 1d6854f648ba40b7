"""An evidence file is JSON Lines, and its last line signs all the others.

Checking one needs no store and no network.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Protocol

from partywall.errors import SetupError
from partywall.json_values import Json, at
from partywall.signing import signer_of

EVIDENCE_FORMAT = 1
JSON_LINES = "application/jsonl"


class Signs(Protocol):
    def sign(self, text: bytes) -> str: ...


def signed_lines(records: Iterable[Json], key: Signs) -> Iterator[str]:
    state = hashlib.sha256()
    for record in records:
        line = json.dumps(record) + "\n"
        state.update(line.encode())
        yield line
    yield _last_line(key.sign(_signed_text(state.hexdigest()))) + "\n"


def _last_line(signature: str) -> str:
    return json.dumps({"type": "signature", "signature": signature})


def _signed_text(sha256: str) -> bytes:
    return f"partywall evidence 1 {sha256}".encode()


def altered(cause: str) -> Json:
    return {"intact": False, "cause": cause}


def check_evidence(text: str, keys: Collection[str]) -> Json:
    """As `evidence verify --json` shows it. With no keys, any key may have signed it."""
    body, _, last = text.removesuffix("\n").rpartition("\n")
    signature = str(at(_parsed(last), "signature"))
    if last != _last_line(signature):
        return altered("its last line is not a signature, so it was cut, added to, or never signed")
    sha256 = hashlib.sha256(f"{body}\n".encode()).hexdigest()
    if (key := signer_of(_signed_text(sha256), signature)) is None:
        return altered("a line was changed, added, moved or removed")
    if keys and key not in keys:
        return altered(f"it is signed by another key, {key}")
    try:
        summary = _summary(map(json.loads, body.split("\n")))
    except (ValueError, TypeError, KeyError, RecursionError):
        raise SetupError("it is signed, but is no evidence that this Partywall can read") from None
    return {"intact": True, "key": key, "key_is_trusted": bool(keys), **summary}


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _summary(records: Iterator[Json]) -> Json:
    head = next(records)
    if head["format"] != EVIDENCE_FORMAT:
        raise ValueError
    requests = 0
    protections: Counter[str] = Counter()
    checks: Counter[str] = Counter()
    listed: dict[str, list[Json]] = {"gap": [], "incident": []}
    for record in records:
        if record["type"] == "request":
            requests += 1
            protections.update([record["protection"] or "unknown"] if record["model"] else [])
            checks.update(filter(None, [record["replay"]]))
        listed.get(record["type"], []).append(record)
    return {
        **{name: head[name] for name in ("tenant", "month", "issued")},
        "requests": requests,
        "protection": dict(protections),
        "replays": dict(checks),
        "gaps": listed["gap"],
        "incidents": listed["incident"],
    }
