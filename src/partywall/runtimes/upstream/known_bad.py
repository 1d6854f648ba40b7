"""Judges an engine's version by known_bad.toml, and by the entries that the operator has added."""

import re
import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from packaging.version import Version

from partywall.config import Config, KnownBad, version_in

# What follows the number, such as a commit or a packager's name, does not order versions.
_NUMBER = re.compile(r"[bv]?\d+(\.\d+)*((a|b|rc|\.post|\.dev)\d*)*")
# What llama.cpp and vLLM call themselves when they are built without their own git history.
_UNNUMBERED = re.compile(r"b\d{1,3}$|0\.1\.dev")


class VersionVerdict(NamedTuple):
    refusal: str | None
    warnings: tuple[str, ...]


@cache
def built_in() -> list[KnownBad]:
    text = files(__package__).joinpath("known_bad.toml").read_text()
    return Config.model_validate(tomllib.loads(text)).known_bad


def judge(runtime: str, stated: str | None, added: Sequence[KnownBad]) -> VersionVerdict:
    entries = [entry for entry in (*built_in(), *added) if entry.runtime == runtime]
    if (version := _version_of(stated)) is None:
        unknown = "it gives no release number, so it may have a known fault; run a numbered release"
        return VersionVerdict(None, (unknown,) if entries else ())
    found = [entry for entry in entries if entry.covers(version)]
    # The cure must get past them all.
    worst = max((one for one in found if one.action == "refuse"), key=_fixed_last, default=None)
    warnings = (_describe(one, stated) for one in found if one.action == "warn")
    return VersionVerdict(_describe(worst, stated) if worst else None, tuple(warnings))


def _version_of(stated: str | None) -> Version | None:
    number = _NUMBER.match(stated or "")
    return version_in(number[0]) if number and not _UNNUMBERED.match(number[0]) else None


def _fixed_last(entry: KnownBad) -> tuple[bool, Version | None]:
    return entry.fixed_in is None, version_in(entry.fixed_in or "0")


def _describe(entry: KnownBad, stated: str | None) -> str:
    source = f" ({entry.source})" if entry.source else ""
    cure = f"upgrade it to {entry.fixed_in} or later" if entry.fixed_in else "no fix is known"
    return f"in version {str(stated)[:40]}, {entry.reason}{source}; {cure}"
