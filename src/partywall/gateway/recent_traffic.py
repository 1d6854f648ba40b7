"""RecentTraffic owns this gateway's last hour of requests, minute by minute, for display."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field

from partywall.json_values import Json
from partywall.times import timestamp

MINUTES = 60
_BUCKET_RATIO = 1.05  # so a percentile is at most 5% too high


@dataclass
class _Minute:
    endings: Counter[str] = field(default_factory=Counter)
    durations: Counter[int] = field(default_factory=Counter)  # of finished requests, by bucket

    def figures(self) -> Json:
        return {
            "requests": self.endings.total(),
            "failed": self.endings["failed"],
            "median_ms": self._percentile(0.5),
            "p95_ms": self._percentile(0.95),
        }

    def _percentile(self, share: float) -> int | None:
        left = share * self.durations.total()
        for bucket, count in sorted(self.durations.items()):
            if (left := left - count) <= 0:
                return round(_BUCKET_RATIO**bucket)
        return None


class RecentTraffic:
    def __init__(self) -> None:
        self._minutes: dict[int, _Minute] = {}

    def count(self, ended: float, ending: str, seconds: float) -> None:
        number = int(ended // 60)
        if number not in self._minutes:
            self._minutes = {n: one for n, one in self._minutes.items() if n > number - MINUTES}
            self._minutes[number] = _Minute()
        minute = self._minutes[number]
        minute.endings[ending] += 1
        if ending == "finished":
            minute.durations[math.ceil(math.log(max(1, 1000 * seconds), _BUCKET_RATIO))] += 1

    def describe(self) -> Json:
        now = int(time.time() // 60)
        minutes = {n: self._minutes.get(n, _Minute()) for n in range(now - MINUTES + 1, now + 1)}
        hour = _Minute()
        for minute in minutes.values():
            hour.endings.update(minute.endings)
            hour.durations.update(minute.durations)
        each = [{"minute": timestamp(60 * n), **one.figures()} for n, one in minutes.items()]
        return hour.figures() | {"minutes": each}
