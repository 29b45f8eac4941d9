"""The hours of the week in which a model's queued work may run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

EXAMPLE = "Mon-Fri 19:00-07:00, Sat-Sun 00:00-24:00"

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_MINUTES = 24 * 60
_TIME = r"(\d{1,2})(?::([0-5]\d))?"
_DASH = r"\s*[-\u2013]\s*"
_ENTRY = re.compile(rf"(?:([a-z]{{3,9}})(?:{_DASH}([a-z]{{3,9}}))?\s+)?{_TIME}{_DASH}{_TIME}", re.ASCII)


@dataclass(frozen=True, slots=True)
class Hours:
    """Times are seconds since the epoch. The windows follow the zone's clock, also when it changes for the summer."""

    zone: ZoneInfo
    by_weekday: tuple[tuple[tuple[int, int], ...], ...]
    """The windows that begin on each day from Monday, in minutes after its midnight. One may end on the next day."""

    def windows(self, start: float, end: float) -> Iterator[tuple[float, float]]:
        """The open parts of this span of time, in order. Windows that touch or overlap come as one."""
        opens = closes = start
        day = datetime.fromtimestamp(start, self.zone).replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
        day -= timedelta(days=1)
        while day.timestamp() < end:
            for minutes in self.by_weekday[day.weekday()]:
                begins, ends = (min((day + timedelta(minutes=each)).timestamp(), end) for each in minutes)
                if begins > closes:
                    if closes > opens:
                        yield opens, closes
                    opens = begins
                closes = max(closes, opens, ends)
            day += timedelta(days=1)
        if closes > opens:
            yield opens, closes

    def contains(self, now: float) -> bool:
        return any(opens == now for opens, _ in self.windows(now, now + 1))

    def closed_between(self, now: float) -> tuple[float | None, float | None]:
        """When the last window closed, and when the next one opens."""
        span_s = 15 * 86400  # A weekly window can fall into the hour that a change of the clock leaves out.
        closed = max((closes for _, closes in self.windows(now - span_s, now)), default=None)
        return closed, next((opens for opens, _ in self.windows(now, now + span_s)), None)


@lru_cache(maxsize=256)
def parse_hours(text: str, time_zone: str) -> Hours:
    """Raises `ValueError` with the entry that it cannot read. A window that ends before it begins runs overnight."""
    by_weekday: list[list[tuple[int, int]]] = [[] for _ in _DAYS]
    for entry in map(str.strip, re.split(r"[,;]", text)):
        if not (found := _ENTRY.fullmatch(entry.lower())):
            raise ValueError(entry)
        first_day, last_day, *clock = found.groups()
        begins, ends = (60 * int(hour) + int(minute or 0) for hour, minute in (clock[:2], clock[2:]))
        days = [_weekday(first_day or "mon"), _weekday(last_day or first_day or "sun")]
        if days[0] is None or days[1] is None or begins >= _DAY_MINUTES or ends > _DAY_MINUTES or begins == ends:
            raise ValueError(entry)
        for day in range(days[0], days[0] + (days[1] - days[0]) % 7 + 1):
            by_weekday[day % 7].append((begins, ends if ends > begins else ends + _DAY_MINUTES))
    return Hours(ZoneInfo(time_zone), tuple(tuple(sorted(windows)) for windows in by_weekday))


def _weekday(name: str) -> int | None:
    return next((number for number, day in enumerate(_DAYS) if day.startswith(name)), None)
