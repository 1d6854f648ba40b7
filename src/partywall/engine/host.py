"""What this machine offers the engine: instructions, cores and memory."""

import math
import os
from pathlib import Path

import psutil

from partywall.engine import _native
from partywall.errors import SetupError

_CGROUP = Path("/sys/fs/cgroup")


def choose_kernels(name: str | None) -> _native.Kernels:
    """The named kernel set, or else the fastest."""
    supported = {kernels.name: kernels for kernels in _native.supported_kernels()}
    if not supported:
        raise SetupError(
            "this Partywall was installed without its embedded engine, which runs models and "
            "checks receipts; install a C++20 compiler, and reinstall with pip's "
            "--force-reinstall and --no-cache-dir"
        )
    if not name:
        return list(supported.values())[-1]
    if name not in supported:
        raise SetupError(
            f"PARTYWALL_ISA is {name!r}, which this CPU cannot run; it has {', '.join(supported)}"
        )
    return supported[name]


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores, within the process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    match _numbers_in(cgroup / "cpu.max"):
        case [quota, period]:
            limits.append(math.ceil(quota / period))
    return min(limits)


def available_memory(cgroup: Path = _CGROUP) -> int:
    """Bytes that can be used without swapping, within the container's limit."""
    available = psutil.virtual_memory().available
    for limit in _numbers_in(cgroup / "memory.max"):
        available = min(available, limit - psutil.Process().memory_info().rss)
    return max(0, available)


def _numbers_in(path: Path) -> list[int]:
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):  # no such controller, or "max"
        return []
