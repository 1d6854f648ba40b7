"""Wraps an engine's private methods, in the versions whose source the hooks were written for."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

from partywall_guard.paged_memory import UncoveredError

_log = logging.getLogger("partywall_guard")


def wrap(target: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the original, and then its arguments. Raises AttributeError if it has moved."""
    original = getattr(target, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(target, name, wrapped)


def require_version(engine: str, version: str, series: str) -> None:
    if not version.startswith(f"{series}."):
        raise UncoveredError(f"it knows {engine} {series}, and this is {version}")


def refuse_features(features: Mapping[str, object]) -> None:
    """Each has whether it is in use."""
    if used := [name for name, in_use in features.items() if in_use]:
        raise UncoveredError(f"it does not cover {', '.join(used)}")


def explain_inaction(error: Exception) -> str:
    """Logs why the guard is not in place, and returns that."""
    moved = f"the engine is not as it expects ({type(error).__name__}: {error})"
    reason = str(error) if isinstance(error, UncoveredError) else moved
    _log.error("partywall-guard is NOT protecting this engine: %s", reason)
    return reason
