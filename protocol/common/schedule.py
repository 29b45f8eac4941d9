"""The fields with which a submit says when its batch runs, in every dialect."""

import time
from datetime import datetime

from slackwater.core.schedule import Schedule
from slackwater.protocol.common.body import Body, optional, required
from slackwater.protocol.common.field_errors import field_error, printable

MAX_PRIORITY = 1_000_000
MAX_DELAY_DAYS = 366
WINDOW = 'a time such as "30m", "24h" or "7d"; what has not finished that long after the submit expires'
WINDOW_PATTERN = r"^[1-9][0-9]{0,3}[smhd]$"

_PRIORITY = f"a whole number from -{MAX_PRIORITY:,} to {MAX_PRIORITY:,}; among the account's batches, higher runs first"
_NOT_BEFORE = 'a time in ISO 8601 with an offset, such as "2027-03-01T22:00:00+01:00"'
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class ScheduleFields(Body):
    priority: int | None = optional(_PRIORITY, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    not_before: str | None = optional(f"{_NOT_BEFORE}; no item starts earlier", max_length=64)
    completion_window: str | None = optional(WINDOW, pattern=WINDOW_PATTERN)

    def schedule(self) -> Schedule:
        window = self.completion_window
        window_s = int(window[:-1]) * _UNITS_S[window[-1]] if window else None
        not_before = None if self.not_before is None else _timestamp(self.not_before)
        delay_s = (not_before or 0) - time.time()
        if delay_s > MAX_DELAY_DAYS * 86400:
            raise field_error(("not_before",), f"is more than {MAX_DELAY_DAYS} days away; check the year")
        if window_s and delay_s >= window_s:
            problem = "is after the end of `completion_window`, which counts from the submit; lengthen the window"
            raise field_error(("not_before",), problem)
        return Schedule(self.priority or 0, not_before, window_s)


class PriorityPatch(Body, extra="forbid"):
    priority: int = required(_PRIORITY, ge=-MAX_PRIORITY, le=MAX_PRIORITY)


def _timestamp(text: str) -> float | None:
    """None for a time before 1970, such as Go's zero time. Not all of those can be written as a date in UTC."""
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise field_error(("not_before",), f'must be {_NOT_BEFORE}, but it is "{printable(text, 40)}"') from None
    if moment.tzinfo is None:
        raise field_error(("not_before",), "has no offset, so its time zone is unknown; add Z, or one such as +01:00")
    return seconds if (seconds := moment.timestamp()) >= 0 else None
