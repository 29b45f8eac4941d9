"""How much queued work a model is expected to do over the coming days.

The next few minutes are taken to be like the last two. Each later time of day is taken to be as it was over the last 24
hours, which foresees a daily peak of live traffic. Nothing runs outside the model's hours.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import sqlalchemy as sa

from slackwater.core.hours import Hours
from slackwater.store.tables import ACTIVITY_SLOT_S, activity

PERIOD_S = 900
_DAY_S = 86400
_RECENT_S = 120.0
_MIN_RECENT_S = 4.0
"""Workers report every two seconds, so a rate cannot be measured over a shorter time."""
_HORIZON_S = 7 * _DAY_S
"""Beyond it, the forecast goes on at its mean rate."""
_BUSY_SHARE = 0.8

_RATE = sa.func.sum(activity.c.work) / sa.func.sum(activity.c.seconds)
_HAD_WORK = (activity.c.queued_s > 0) | (activity.c.work > 0)
_SINCE = (activity.c.model == sa.bindparam("model"), activity.c.at >= sa.bindparam("since"), activity.c.seconds > 0)
_RECENT = sa.select(_RATE).where(*_SINCE, _HAD_WORK).group_by(activity.c.worker)
_PERIOD = activity.c.at // sa.literal_column(str(PERIOD_S), sa.Integer)
# A device that ran out of queued work says nothing about how much more it could have done.
_WAS_BUSY = activity.c.sync_s + activity.c.queued_s >= _BUSY_SHARE * activity.c.seconds
_WITHIN_A_DAY = activity.c.at < sa.bindparam("since", type_=sa.BigInteger) + _DAY_S
_BY_PERIOD = (
    sa.select(_PERIOD, _RATE).where(*_SINCE, _WITHIN_A_DAY, _HAD_WORK, _WAS_BUSY).group_by(_PERIOD, activity.c.worker)
)
_SPEED = (
    sa.select(sa.func.sum(activity.c.work) / sa.func.sum(activity.c.queued_s))
    .where(*_SINCE, activity.c.queued_s > 0)
    .group_by(activity.c.worker)
)


class Capacity:
    """The work that is expected to be done between `now` and each later time."""

    def __init__(self, now: float, recent: float, by_period: Mapping[int, float], hours: Hours | None) -> None:
        """Rates are in work per second. `by_period` is by the number of the period in its day, and may have gaps."""
        usual = fmean(by_period.values()) if by_period else recent
        self._times, self._work = [now], [0.0]
        for at, closes in hours.windows(now, now + _HORIZON_S) if hours else [(now, now + _HORIZON_S)]:
            self._add(at, 0.0)
            while at < closes:
                period = int(at // PERIOD_S)
                rate = by_period.get(period % (_DAY_S // PERIOD_S), usual)
                is_soon = at < now + PERIOD_S / 2
                self._add(at := min((period + 1) * PERIOD_S, closes), recent if recent and is_soon else rate)
        self._add(now + _HORIZON_S, 0.0)
        self.is_known = self._work[-1] > 0

    def work_until(self, time: float) -> float:
        return _interpolate(self._times, self._work, time)

    def time_of(self, work: float) -> float:
        """When this much work will have been done. The capacity must be known."""
        return _interpolate(self._work, self._times, work)

    def _add(self, until: float, rate: float) -> None:
        self._work.append(self._work[-1] + rate * (until - self._times[-1]))
        self._times.append(until)


def recent_rate(connection: sa.Connection, model: str, now: float, running_since: float | None) -> float:
    """Work per second since the model's oldest running batch started, or 0 if that cannot be measured yet."""
    since = max(running_since or now, now - _RECENT_S)
    if now - since < _MIN_RECENT_S:
        return 0.0
    return float(sum(connection.scalars(_RECENT, {"model": model, "since": int(since - since % ACTIVITY_SLOT_S)})))


def rates_by_period(connection: sa.Connection, model: str, now: float) -> dict[int, float]:
    """Of the last day's whole periods. If the device was never kept busy, one has the speed of its queued work."""
    since = int(now) // PERIOD_S * PERIOD_S - _DAY_S
    rates: dict[int, float] = defaultdict(float)
    for period, rate in connection.execute(_BY_PERIOD, {"model": model, "since": since}):
        rates[int(period) % (_DAY_S // PERIOD_S)] += float(rate)
    if not rates and (speed := sum(connection.scalars(_SPEED, {"model": model, "since": since}))):
        rates[0] = float(speed)
    return dict(rates)


def _interpolate(xs: Sequence[float], ys: Sequence[float], x: float) -> float:
    """Both sequences ascend. Past their ends, the line goes on from their first point through their last."""
    after = bisect_left(xs, x)
    if after == 0:
        return ys[0]
    low, high = (0, -1) if after == len(xs) else (after - 1, after)
    return ys[low] + (x - xs[low]) * (ys[high] - ys[low]) / (xs[high] - xs[low])
