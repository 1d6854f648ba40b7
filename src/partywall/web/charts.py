"""Lays out bar charts, and adds up a month of usage for them."""

from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from partywall.json_values import Json
from partywall.money import amount_of, spelled
from partywall.store.usage import COUNTS
from partywall.times import Month

_LOWEST_BAR = 2  # so that a little differs from nothing


class ChartBar(NamedTuple):
    label: str
    value: Any  # a number, or an amount of money
    height: float  # out of 100


class BarChart(NamedTuple):
    bars: list[ChartBar]
    peak: ChartBar


def bar_chart(rows: Sequence[Json], label: str, figure: str) -> BarChart:
    sizes = [Decimal(str(row[figure] or 0)) for row in rows]
    most = max(sizes)
    heights = [
        max(_LOWEST_BAR, round(float(100 * size / most), 1)) if size else 0 for size in sizes
    ]
    bars = [ChartBar(row[label], row[figure], one) for row, one in zip(rows, heights, strict=True)]
    return BarChart(bars, bars[sizes.index(most)])


def month_of_usage(month: Month, rows: Iterable[Json]) -> Json:
    """The rows are those of `usage --by day`. A day that has none gets zeros."""
    used = {row["day"]: row for row in rows}
    nothing: Json = dict.fromkeys(COUNTS, 0) | {"cost": "0"}
    names = (str(date(*month, number + 1)) for number in range(month.last_day.day))
    days = [_with_hits(used.get(name) or nothing | {"day": name}) for name in names]
    total: Json = {name: sum(day[name] for day in days) for name in COUNTS}
    total["cost"] = spelled(sum(amount_of(day["cost"]) for day in days))
    following = Month.of(month.last_day + timedelta(1))
    return {
        "month": str(month),
        "name": f"{month.first_day:%B %Y}",
        "previous": str(Month.of(month.first_day - timedelta(1))),
        "next": str(following) if following <= Month.current() else None,
        "days": days,
        "total": _with_hits(total),
    }


def _with_hits(counts: Json) -> Json:
    share = counts["cached_tokens"] / max(1, counts["prompt_tokens"])
    return counts | {"percent_cached": round(100 * share, 1)}
