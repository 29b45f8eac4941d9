"""The last day of each device's time, and of each model's sync latency."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

import sqlalchemy as sa

from slackwater.core.activity import Activity, Snapshot, Timing
from slackwater.store.codec import encode_snapshot
from slackwater.store.database import Database, Now, upsert_sums
from slackwater.store.tables import ACTIVITY_SLOT_S, ACTIVITY_SUMS, activity, latencies, workers
from slackwater.store.types import Worker

SLOT_S = ACTIVITY_SLOT_S
LATENCY_SLOT_S = 300
KEEP_S = 25 * 3600
MEASURES = ("first_token", "per_token")
_BIN = 1.02
"""Each bin of a histogram is this much wider than the one before, which bounds a percentile's error at 1%."""
_P99_MIN_REQUESTS = 100
_DEVICE_WIDE = ("seconds", "probed_s", "others_s", "utilized_s")
"""Every worker on a device reports the same value for these fields. For the others, each reports its own part."""


@dataclass(frozen=True, slots=True)
class Percentiles:
    requests: int
    p50_ms: float
    p99_ms: float | None
    """Null with too few requests to tell."""


class History:
    def __init__(self, database: Database) -> None:
        self._database = database

    def now(self) -> float:
        with self._database.read() as connection:
            return connection.execute(sa.select(Now())).scalar_one()

    def record(
        self, worker: Worker, device: str, snapshot: Snapshot, done: Activity, timings: Iterable[Timing]
    ) -> None:
        bins = Counter(
            (measure, timing.beside_queue, round(math.log(max(seconds, 1e-6), _BIN)))
            for timing in timings
            for measure, seconds in zip(MEASURES, (timing.first_token_s, timing.per_token_s), strict=True)
            if seconds is not None
        )
        is_this = workers.c.id == worker.id
        with self._database.write() as connection:
            if (now := connection.scalar(sa.select(Now()).where(is_this))) is None:
                return
            slot = {"device": device, "at": _floor(now, SLOT_S), "worker": worker.name, "model": worker.model}
            sums = dict(zip(ACTIVITY_SUMS, done, strict=True))
            connection.execute(upsert_sums(connection, activity, ACTIVITY_SUMS), slot | sums)
            slot = {"at": _floor(now, LATENCY_SLOT_S), "model": worker.model}
            # Rows are locked in one order, or two replicas of a model would deadlock.
            rows = [
                slot | {"measure": measure, "beside_queue": beside, "bin": at, "requests": count}
                for (measure, beside, at), count in sorted(bins.items())
            ]
            if rows:
                connection.execute(upsert_sums(connection, latencies, ("requests",)), rows)
            # Last, so that the worker's heartbeat does not wait for its row while this waits for another replica.
            connection.execute(workers.update().where(is_this).values(snapshot=encode_snapshot(snapshot)))

    def delete_old(self) -> None:
        before = int(self.now()) - KEEP_S
        with self._database.write() as connection:
            for table in (activity, latencies):
                connection.execute(table.delete().where(table.c.at < before))

    def devices(self, now: float) -> list[str]:
        """The devices that reported within a minute of the latest report."""
        with self._database.read() as connection:
            last = connection.scalar(sa.select(sa.func.max(activity.c.at))) or int(now)
            return sorted(connection.scalars(sa.select(activity.c.device).where(activity.c.at >= last - 60).distinct()))

    def of_device(self, device: str, start: int, step_s: int) -> dict[int, Activity]:
        """The device's activity in each interval, by its start time. `start` and `step_s` are multiples of `SLOT_S`."""
        step = (activity.c.at // sa.literal_column(str(step_s), sa.Integer)).label("step")
        query = (
            sa.select(step, *(sa.func.sum(activity.c[name]) for name in ACTIVITY_SUMS))
            .where(activity.c.device == device, activity.c.at >= start)
            .group_by(step, activity.c.worker)
        )
        by_step = defaultdict(list)
        with self._database.read() as connection:
            for number, *sums in connection.execute(query):
                by_step[number * step_s].append(sums)
        reducers = [max if name in _DEVICE_WIDE else sum for name in ACTIVITY_SUMS]
        return {
            at: Activity(*(reduce(column) for reduce, column in zip(reducers, zip(*parts, strict=True), strict=True)))
            for at, parts in sorted(by_step.items())
        }

    def latency(self, since: float) -> dict[tuple[str, str, bool], Percentiles]:
        """Latency percentiles by model, measure, and whether queued work was running."""
        groups = (latencies.c.model, latencies.c.measure, latencies.c.beside_queue, latencies.c.bin)
        query = sa.select(*groups, sa.func.sum(latencies.c.requests)).group_by(*groups).order_by(*groups)
        histograms: dict[tuple[str, str, bool], dict[int, int]] = defaultdict(dict)
        with self._database.read() as connection:
            for model, measure, beside, at, count in connection.execute(
                query.where(latencies.c.at >= _floor(since, LATENCY_SLOT_S))
            ):
                histograms[model, measure, beside][at] = int(count)
        return {which: _percentiles(histogram) for which, histogram in histograms.items()}


def _floor(seconds: float, slot_s: int) -> int:
    return int(seconds // slot_s * slot_s)


def _percentiles(histogram: dict[int, int]) -> Percentiles:
    requests = sum(histogram.values())

    def at(share: float) -> float:
        reached = zip(histogram, accumulate(histogram.values()), strict=True)
        return 1000 * _BIN ** next(at for at, count in reached if count >= share * requests)

    return Percentiles(requests, at(0.5), at(0.99) if requests >= _P99_MIN_REQUESTS else None)
