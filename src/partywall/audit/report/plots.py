"""Places the marks of the report's two kinds of plot. page.html draws them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from partywall.audit.results import ProbeResult
from partywall.audit.sequential_test import DECISIVE

LEFT = 62
RIGHT = 420
TOP = 12
BOTTOM = 180


class Point(NamedTuple):
    x: float
    y: float


@dataclass
class Plot:
    title: str
    x_label: str
    count: int
    low: float
    high: float
    joined: bool
    series: dict[str, list[Point]] = field(default_factory=dict)
    ticks: list[tuple[float, str]] = field(default_factory=list)
    threshold: float | None = None

    def place(self, index: int, value: float) -> Point:
        share = (max(value, self.low) - self.low) / (self.high - self.low)
        x = LEFT + (RIGHT - LEFT) * index / self.count
        return Point(round(x, 1), round(BOTTOM - (BOTTOM - TOP) * share, 1))


def plots_of(probe: ProbeResult) -> list[Plot]:
    return [plot for plot in (_timings(probe), _evidence(probe)) if plot]


def _timings(probe: ProbeResult) -> Plot | None:
    if not probe.timings:
        return None
    # The slowest are drawn at the top edge, so that one stall does not flatten the rest.
    ordered = sorted(timing.seconds for timing in probe.timings)
    high = max(1e-3, 1.25 * ordered[int(0.9 * len(ordered))])
    plot = Plot("How long B waited", "round", len(ordered), 0, high, joined=False)
    for name, primed in (("A fresh prompt", False), ("A prompt that A had sent", True)):
        plot.series[name] = [
            plot.place(number, min(timing.seconds, high))
            for number, timing in enumerate(probe.timings, 1)
            if timing.primed == primed
        ]
    values = [high * quarter / 4 for quarter in range(5)]
    digits = 0 if high > 0.02 else 1
    plot.ticks = [(plot.place(0, value).y, f"{value * 1000:,.{digits}f} ms") for value in values]
    return plot


def _evidence(probe: ProbeResult) -> Plot | None:
    tests = [test for test in probe.tests if test.log10_wealth]
    if not tests:
        return None
    high = max(10, math.ceil(max(max(test.log10_wealth) for test in tests)))
    longest = max(len(test.log10_wealth) for test in tests)
    plot = Plot("Odds against chance", "bet", longest, -3, high, joined=True)
    for test in tests:
        plot.series[test.name] = [plot.place(*mark) for mark in enumerate([0, *test.log10_wealth])]
    plot.ticks = [(plot.place(0, 0).y, "even")]
    plot.ticks += [(plot.place(0, 4).y, "10⁴ to 1"), (plot.place(0, 8).y, "10⁸ to 1")]
    plot.threshold = plot.place(0, DECISIVE).y
    return plot
