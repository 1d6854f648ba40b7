"""Reads an earlier audit's JSON, and says what has changed since."""

import json
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from partywall.audit.report import LABELS
from partywall.audit.results import (
    FORMAT,
    BaselineChange,
    CacheReach,
    Comparison,
    ProbeVerdict,
    Report,
    Verdict,
)
from partywall.errors import SetupError
from partywall.json_values import at

_MOST_BYTES = 16 * 2**20
_NAMES = {
    "base_url": "The endpoint",
    "api": "The API",
    "model": "The model",
    "context": "The context",
    "proxy": "The proxy",
    "version": "Partywall's version",
}


class EarlierProbe(BaseModel):
    name: str
    verdict: ProbeVerdict
    cache: CacheReach | None = None


class Baseline(BaseModel):
    """What is compared. The fields with defaults are missing from the earliest files."""

    verdict: Verdict
    base_url: str
    model: str
    started: str
    probes: list[EarlierProbe] = Field(min_length=1)
    context: int | None = None
    api: str = "openai"
    proxy: str | None = None
    version: str | None = None
    key_fingerprints: dict[str, str] | None = None


def read_baseline(source: str | PathLike[str] | Mapping[str, Any]) -> Baseline:
    """No error quotes the file, which could be one of keys, given by mistake."""
    name = "the baseline" if isinstance(source, Mapping) else f"the baseline {source}"
    document = dict(source) if isinstance(source, Mapping) else _load(Path(source), name)
    stated = at(document, "format")
    if type(stated) is not int:
        raise SetupError(f"{name} is not an audit; give what `partywall audit --json` printed")
    if stated != FORMAT:
        raise SetupError(f"{name} has format {stated}, and this version reads only {FORMAT}")
    try:
        return Baseline.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise SetupError(f"{name} is not a whole audit: {place!r}: {problem['msg']}") from None


def _load(path: Path, name: str) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES)
    except OSError as error:
        raise SetupError(f"cannot read {name}: {error.strerror}") from None
    if not data.strip():
        raise SetupError(f"{name} is empty; a shell empties a file that output is redirected to")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        where = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        cure = "give what `partywall audit --json` printed"
        raise SetupError(f"{name} is not JSON{where}; {cure}") from None


def compare(earlier: Baseline, report: Report) -> Comparison:
    changes = [
        *_verdict("verdict", "The verdict", earlier.verdict, report.verdict),
        *_probes(earlier, report),
        *_settings(earlier, report),
        *_keys(earlier.key_fingerprints or {}, report.key_fingerprints),
    ]
    recorded = {"version": earlier.version, "keys": earlier.key_fingerprints}
    return Comparison(earlier.started, changes, [name for name in recorded if not recorded[name]])


def _verdict(what: str, name: str, before: str | None, now: str | None) -> Iterator[BaselineChange]:
    if before != now:
        then, today = (f'"{LABELS[one].lower()}"' if one else "not run" for one in (before, now))
        yield BaselineChange(what, before, now, f"{name} was {then}, and is now {today}.")


def _probes(earlier: Baseline, report: Report) -> Iterator[BaselineChange]:
    before = {probe.name: probe for probe in earlier.probes}
    now = {probe.name: probe for probe in report.probes}
    for name in now | before:
        old = before.get(name)
        new = now.get(name)
        verdicts = (old.verdict if old else None, new.verdict if new else None)
        yield from _verdict(f"probe {name}", f"The probe {name}", *verdicts)
        if old and new and old.cache and new.cache:
            yield from _cache(old.cache, new.cache)


def _cache(before: CacheReach, now: CacheReach) -> Iterator[BaselineChange]:
    # Each audit measures its words anew, so one length comes out a little differently each time.
    shorter, longer = sorted([before.prompt_tokens, now.prompt_tokens])
    if longer > 1.25 * shorter:
        name = "The length at which the cache was tested"
        yield _change("cache.prompt_tokens", name, before.prompt_tokens, now.prompt_tokens)
    if before.breakpoint != now.breakpoint:
        name = "The breakpoint that the cache needs"
        yield _change("cache.breakpoint", name, before.breakpoint, now.breakpoint)


def _settings(earlier: Baseline, report: Report) -> Iterator[BaselineChange]:
    for what, name in _NAMES.items():
        before = getattr(earlier, what)
        now = getattr(report, what)
        if before != now and (before or what != "version"):
            yield _change(what, name, before, now)


def _keys(before: Mapping[str, str], now: Mapping[str, str]) -> Iterator[BaselineChange]:
    for account, other in ("AB", "BA"):
        if account in before and before[account] != now[account]:
            which = f"the one that {other} had" if now[account] == before.get(other) else "another"
            summary = f"{account}'s key is now {which}."
            yield BaselineChange(f"key {account}", before[account], now[account], summary)


def _change(
    what: str, name: str, before: str | int | None, now: str | int | None
) -> BaselineChange:
    return BaselineChange(
        what, before, now, f"{name} was {before or 'none'}, and is now {now or 'none'}."
    )
