"""What replay and the sentinel cost at their defaults: one server with them and one without."""

import signal
import statistics
import time

from benchmarks import loads
from harness.models import SMALL
from harness.partywall import gateway

SECONDS = 140
LOADS = {
    "32 streams": lambda server: loads.streams(server, 32, 128, 64),
    "Prefill, 512 tokens": lambda server: statistics.harmonic_mean(
        [loads.prefill(server, 512) for _ in range(6)]
    ),
}


def main():
    with (
        gateway({SMALL: {}}, sentinel=0.01) as watched,
        gateway({SMALL: {"replay": 0}}, sentinel=0) as bare,
    ):
        rounds = {name: [] for name in LOADS}
        end = time.monotonic() + SECONDS
        while time.monotonic() < end:
            for name, load in LOADS.items():
                rounds[name].append(
                    [timed_alone(load, *pair) for pair in ((watched, bare), (bare, watched))]
                )
    print("| Tokens a second | Watched | Not watched | Ratio |\n|---|---|---|---|")
    for name, pairs in rounds.items():
        ours, theirs = map(statistics.harmonic_mean, zip(*pairs, strict=True))
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.3f} |")


def timed_alone(load, server, other):
    """The other is stopped meanwhile, so that each pays for its own background work."""
    other.process.send_signal(signal.SIGSTOP)
    try:
        return load(server)
    finally:
        other.process.send_signal(signal.SIGCONT)


if __name__ == "__main__":
    main()
