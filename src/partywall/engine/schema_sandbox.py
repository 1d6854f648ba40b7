"""Tries a doubtful grammar in a process of its own, before the server's process compiles it.

llguidance has limits for most of its work, but a long chain of references overflows its stack, and
a few hundred `patternProperties` take too long. A small grammar has no room for such a chain.
"""

import os
import resource
import subprocess
import sys
import threading
from contextlib import suppress

TOO_HEAVY = "it takes too much time or memory"

_LARGEST_UNTRIED = 8192
_LIMITS = {
    resource.RLIMIT_CPU: 5,
    resource.RLIMIT_DATA: 2**29,
    resource.RLIMIT_STACK: 2**20,  # well under any thread's
    resource.RLIMIT_CORE: 0,  # a dump would hold the schema
}
_this_thread = threading.local()


def is_safe_to_compile(lark: str, *, is_doubtful: bool = False) -> bool:
    """A grammar that a caller wrote is doubtful, however small."""
    if not (is_doubtful or len(lark) > _LARGEST_UNTRIED or "patternProperties" in lark):
        return True
    command = [sys.executable, "-P", __file__]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet) as process:
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(lark.encode())
        _, process.returncode, usage = os.wait4(process.pid, 0)
    _this_thread.seconds = sandbox_time() + usage.ru_utime + usage.ru_stime
    return not process.returncode


def sandbox_time() -> float:
    """The CPU time of the processes that this thread has started, to add to `time.thread_time`."""
    return getattr(_this_thread, "seconds", 0.0)


def _compile_within_limits() -> None:
    os.nice(10)
    from llguidance import LLMatcher

    for kind, limit in _LIMITS.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))
    LLMatcher.validate_grammar(sys.stdin.read())


if __name__ == "__main__":
    _compile_within_limits()
