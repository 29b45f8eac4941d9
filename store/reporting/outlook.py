"""What each open batch can expect: why it is held, or else how long it has left."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from slackwater.core.holds import Hold
from slackwater.core.units import duration, utc_time
from slackwater.store.database import Database
from slackwater.store.queue.forecast import MAX_BATCHES, OPEN_BATCHES, Forecast, Forecaster, OpenBatch
from slackwater.store.reporting.holds import HeldWork, holds_by_model, holds_of
from slackwater.store.tables import batches
from slackwater.store.types import Batch

_REST_PER_READ = 100
"""A forecast is reused for this many times as long as it took, so polls spend at most 1% of a thread on it."""

_NOT_HELD = OPEN_BATCHES.where(batches.c.model == sa.bindparam("model"), batches.c.held_at.is_(None))
_WANTED = OPEN_BATCHES.add_columns(batches.c.public_id, batches.c.model).where(
    batches.c.public_id.in_(sa.bindparam("ids", expanding=True))
)


@dataclass(frozen=True, slots=True)
class Outlook:
    hold: Hold | None = None
    seconds_left: float | None = None
    """An estimate. A held batch has none, and nor has one whose model has not been measured."""
    warning: str | None = None
    """Set if the batch is not expected to meet its deadline."""


class _Queue(NamedTuple):
    forecast: Forecast
    batches: list[OpenBatch]


class Outlooks:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._forecaster = Forecaster()
        self._queues: dict[str, tuple[float, _Queue | None]] = {}
        self._reading = threading.Lock()

    def of(self, wanted: Sequence[Batch]) -> dict[str, Outlook]:
        """By batch id, for every batch. One that has ended has an empty outlook."""
        outlooks = {batch.id: Outlook() for batch in wanted}
        if not (open_batches := [batch for batch in wanted if batch.pending]):
            return outlooks
        with self._database.read() as connection:
            holds = holds_of(connection, [batch.id for batch in open_batches])
            estimates = self._estimates(
                connection, [each.id for each in open_batches if each.deadline or each.id not in holds]
            )
        for batch in open_batches:
            hold, (seconds_left, ends_at) = holds.get(batch.id), estimates.get(batch.id, (None, None))
            outlooks[batch.id] = Outlook(hold, None if hold else seconds_left, _warning(batch, hold, ends_at))
        return outlooks

    def holds_by_model(self) -> list[HeldWork]:
        with self._database.read() as connection:
            return holds_by_model(connection)

    def _estimates(self, connection: sa.Connection, batch_ids: Sequence[str]) -> dict[str, tuple[float, float]]:
        """Seconds left, and when that is. They count the wait for a start time and for the model's hours."""
        rows = connection.execute(_WANTED, {"ids": batch_ids}).all() if batch_ids else []
        queues = {model: self._queue(connection, model) for model in {row.model for row in rows}}
        estimates = {}
        for row in rows:
            if queue := queues[row.model]:
                ends_at = queue.forecast.ends_at(row, queue.batches)
                estimates[row.public_id] = ends_at - queue.forecast.now, ends_at
        return estimates

    def _queue(self, connection: sa.Connection, model: str) -> _Queue | None:
        """None if the model's batches get no estimate."""
        with self._reading:
            fresh_until, queue = self._queues.get(model, (0.0, None))
            if (began := time.monotonic()) >= fresh_until:
                forecast, queue = self._forecaster.forecast(connection, model), None
                if forecast and forecast.capacity.is_known and forecast.open_batches <= MAX_BATCHES:
                    rows = connection.execute(_NOT_HELD, {"model": model})
                    queue = _Queue(forecast, list(map(forecast.open_batch, rows)))
                self._queues[model] = began + min(_REST_PER_READ * (time.monotonic() - began), 10.0), queue
            return queue


def _warning(batch: Batch, hold: Hold | None, ends_at: float | None) -> str | None:
    if batch.deadline is None:
        return None
    expires = f"Items that have not finished by {utc_time(batch.deadline)} will expire."
    if hold and hold.until and hold.until >= batch.deadline:
        return f"The batch is held until after its deadline. {hold.message} {expires}"
    if ends_at is not None and ends_at > batch.deadline:
        return f"The batch is expected to end about {duration(ends_at - batch.deadline)} after its deadline. {expires}"
    if hold and hold.until is None and hold.cause != "behind":
        return f"The batch is held, and its window keeps running. {hold.message} {expires}"
    return None
