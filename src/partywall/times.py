"""Times as people and programs read them: RFC 3339, in UTC."""

import calendar
import re
from datetime import UTC, date, datetime
from typing import NamedTuple, overload


@overload
def timestamp(seconds: float) -> str: ...
@overload
def timestamp(seconds: float | None) -> str | None: ...
def timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else _spelled(seconds, "seconds")


def when(seconds: float | None) -> str | None:
    """To the millisecond."""
    return None if seconds is None else _spelled(seconds, "milliseconds")


def _spelled(seconds: float, precision: str) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat("T", precision).replace("+00:00", "Z")


def start_of_the_hour(seconds: float) -> int:
    return int(seconds // 3600 * 3600)


class Month(NamedTuple):
    year: int
    number: int

    @classmethod
    def of(cls, day: date) -> "Month":
        return cls(day.year, day.month)

    @classmethod
    def current(cls) -> "Month":
        return cls.of(datetime.now(UTC))

    @classmethod
    def from_text(cls, text: object) -> "Month":
        if not (found := re.fullmatch(r"([2-8]\d{3})-(0?[1-9]|1[0-2])", str(text).strip())):
            raise ValueError("it should be a month, such as 2026-12")
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.year}-{self.number:02}"

    @property
    def first_day(self) -> date:
        return date(*self, 1)

    @property
    def last_day(self) -> date:
        return date(*self, calendar.monthrange(*self)[1])

    @property
    def start(self) -> int:
        return calendar.timegm(self.first_day.timetuple())

    @property
    def end(self) -> int:
        """When the next begins."""
        return calendar.timegm(self.last_day.timetuple()) + 86_400
