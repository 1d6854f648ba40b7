"""Adds up usage into rows and statements. Nothing is rounded, so any two ways of adding agree."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from datetime import date
from itertools import chain
from typing import Literal, TypeVar, cast

from partywall.admin.records import DayRecord, UsageRecord
from partywall.json_values import Json
from partywall.money import Price, spelled
from partywall.store.store import Store
from partywall.store.usage import COUNTS, UsageLine
from partywall.times import Month

Grouping = Literal["model", "key"]
Group = TypeVar("Group", bound=Hashable)

_PRICES = [f"{name}_price" for name in Price._fields]


def usage_rows(
    store: Store,
    tenant: str | None = None,
    model: str | None = None,
    first: date | None = None,
    last: date | None = None,
    *,
    by_key: bool = False,
) -> Iterator[UsageRecord]:
    """In the order of `place_of_usage`."""

    def group_of(line: UsageLine) -> tuple[str, ...]:
        key = line.key
        return key.day, line.tenant, key.model, key.tenant_id, key.key_id if by_key else ""

    for lines in store.usage.by_day(tenant, first, last):
        totals = _totals((one for one in lines if model in (None, one.key.model)), group_of)
        for (day, name, its_model, identity, key_id), counts in sorted(totals.items()):
            row = {"day": day, "tenant": name, "model": its_model}
            row |= _figures(counts, tenant_id=identity)
            yield cast(UsageRecord, row | ({"key_id": key_id or None} if by_key else {}))


def place_of_usage(row: UsageRecord) -> list[str]:
    return [row["day"], row["tenant"], row["model"], row["tenant_id"], row.get("key_id") or ""]


def daily_rows(
    store: Store, tenant: str | None, first: date | None, last: date | None
) -> list[DayRecord]:
    totals = sorted(store.usage.daily_totals(tenant, first, last).items())
    return [cast(DayRecord, {"day": day} | _figures(counts)) for day, counts in totals]


def statement_columns(by: Grouping) -> list[str]:
    about = ["model", *_PRICES] if by == "model" else ["key_id", "label"]
    return ["month", "tenant", "tenant_id", *about, *COUNTS, "cost"]


def statement(store: Store, month: Month, tenant: str | None, by: Grouping) -> Json:
    """By model, there is a line for each price that it had."""

    def group_of(line: UsageLine) -> tuple[str, ...]:
        key = line.key
        about = (key.model, *Price.from_text(key.price)) if by == "model" else (key.key_id,)
        return line.tenant, key.tenant_id, *about

    days = store.usage.by_day(tenant, month.first_day, month.last_day)
    totals = _totals(chain.from_iterable(days), group_of)
    columns = statement_columns(by)
    lines = [
        dict(zip(columns, (str(month), *group), strict=False)) | _figures(counts)
        for group, counts in sorted(totals.items())
    ]
    if by == "key":
        labels = store.keys.labels([line["key_id"] for line in lines])
        for line in lines:
            line |= {"key_id": line["key_id"] or None, "label": labels.get(line["key_id"])}
    total = spelled(sum(counts["cost"] for counts in totals.values()))
    ordered = [{name: line[name] for name in columns} for line in lines]
    return {"month": str(month), "by": by, "lines": ordered, "total": total}


def _totals(
    lines: Iterable[UsageLine], group_of: Callable[[UsageLine], Group]
) -> dict[Group, Counter[str]]:
    totals: defaultdict[Group, Counter[str]] = defaultdict(Counter)
    for line in lines:
        totals[group_of(line)].update(line.counts, cost=line.cost)
    return totals


def _figures(counts: Counter[str], **more: str) -> Json:
    return {name: counts[name] for name in COUNTS} | more | {"cost": spelled(counts["cost"])}
