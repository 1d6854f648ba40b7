"""Places the marks of the report's charts. page.html draws them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from partywall.audit.report.opening import percent
from partywall.audit.results import ProbeResult, Report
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
    threshold_label: str = ""

    def place(self, index: int, value: float) -> Point:
        share = (max(value, self.low) - self.low) / (self.high - self.low)
        x = LEFT + (RIGHT - LEFT) * index / self.count
        return Point(round(x, 1), round(BOTTOM - (BOTTOM - TOP) * share, 1))


class Bar(NamedTuple):
    name: str
    share: float  # of the bar's width that is filled
    label: str
    verdict: str = "no_leak_found"


def coverage_of(report: Report) -> list[Bar]:
    """For each probe with a bound, the leaks that it would have seen, by how often they strike."""
    bars = []
    for probe in report.probes:
        rate = probe.cache.least_hit_rate if probe.cache else probe.leak_rate_bound
        if probe.verdict in ("skipped", "inconclusive"):
            bars.append(Bar(probe.name, 0, "not tested", probe.verdict))
        elif probe.verdict == "no_leak_found" and rate:
            bars.append(Bar(probe.name, 1 - rate, f"{percent(rate)} or more"))
    return bars


def lengths_of(report: Report) -> list[Bar]:
    lengths = {
        "Cache tested at": sum(probe.cache.prompt_tokens for probe in report.probes if probe.cache),
        "Longest prompt": report.longest_prompt,
        "Context": report.context or 0,
    }
    most = max(lengths.values())
    return [Bar(name, n / most, f"{n:,}", "skipped") for name, n in lengths.items() if n]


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
    if (cache := probe.cache) and cache.least_saving and cache.typical_seconds:
        plot.threshold = plot.place(0, cache.typical_seconds * (1 - cache.least_saving)).y
        plot.threshold_label = "hits this fast would have been seen"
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
    plot.threshold_label = "decisive above this line"
    return plot
