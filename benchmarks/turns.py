"""How servers share one machine while they are timed: only one runs at any moment."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks import loads
from benchmarks.contenders import BASELINE, PEERS
from harness.processes import Running

_SECONDS_TO_SETTLE = 0.7
_IDLE_PERCENT = 10  # of one core
_SECONDS_IN_A_SLICE = 0.02
_WORTH_ANOTHER_ROUND = 0.95  # of the speed of a server's best setting


def _short_reply(server):
    loads.decode(server, 64, 4)


def turn_about(contenders, load, rounds, warm_up=_short_reply):
    """`load` gives one or more speeds. For each, by name, the median of the best setting."""
    if BASELINE in contenders:
        return in_time_slices(contenders, load, rounds, warm_up)
    entries = [_Entry(name, server, []) for name, each in contenders.items() for server in each]
    with _stopped([entry.server for entry in entries]):
        for entry in entries:
            _take_turn(entry, warm_up)
        for _ in range(rounds):
            entries.reverse()  # so that drift favours nobody
            for entry in entries:
                entry.rounds.append(_take_turn(entry, load))
            best = {name: _best_of(entries, name) for name in contenders}
            entries = [e for e in entries if any(e.medians >= _WORTH_ANOTHER_ROUND * best[e.name])]
    return [
        dict(zip(best, speeds, strict=True)) for speeds in np.transpose([*best.values()]).tolist()
    ]


def in_time_slices(builds, load, rounds, warm_up=_short_reply):
    """Both builds run the load at once. Each is paused half of the time, so speeds are halved.

    Whole turns differ by a tenth on a shared machine, which would hide what a change has cost.
    """
    servers = [server for (server,) in builds.values()]
    for server in servers:
        warm_up(server)
    speeds = []
    with ThreadPoolExecutor(len(servers)) as clients:
        for _ in range(rounds):
            time.sleep(_SECONDS_TO_SETTLE)
            runs = [clients.submit(load, server) for server in servers]
            while not all(run.done() for run in runs):
                for server in random.sample(servers, len(servers)):
                    with _stopped([server]):
                        time.sleep(_SECONDS_IN_A_SLICE)
            speeds.append([np.atleast_1d(run.result()) for run in runs])
    return [dict(zip(builds, pair, strict=True)) for pair in np.mean(speeds, axis=0).T.tolist()]


class _Entry(NamedTuple):
    name: str
    server: Running
    rounds: list

    @property
    def medians(self):
        return np.atleast_1d(np.median(self.rounds, axis=0))


def _best_of(entries, name):
    return np.max([entry.medians for entry in entries if entry.name == name], axis=0)


def _take_turn(entry, load):
    """Partywall replays and probes when it is idle, and that must not fall in another's turn.

    It is left to finish before each pause, and on waking, since probes fall due meanwhile.
    A peer has nothing to finish, and may poll for ever.
    """
    os.killpg(entry.server.process.pid, signal.SIGCONT)
    if entry.name in PEERS:
        time.sleep(_SECONDS_TO_SETTLE)
        speeds = load(entry.server)
    else:
        _wait_until_idle(entry.server)
        speeds = load(entry.server)
        _wait_until_idle(entry.server)
    os.killpg(entry.server.process.pid, signal.SIGSTOP)
    return speeds


def _wait_until_idle(server):
    process = psutil.Process(server.process.pid)
    while process.cpu_percent(_SECONDS_TO_SETTLE) > _IDLE_PERCENT:
        pass


@contextmanager
def _stopped(servers):
    for server in servers:
        os.killpg(server.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for server in servers:
            os.killpg(server.process.pid, signal.SIGCONT)
