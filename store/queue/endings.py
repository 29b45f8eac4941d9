"""The events that announce the ends of batches, written inside the transaction that ends them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from slackwater.core.errors import Failure
from slackwater.core.events import EventType
from slackwater.store.queue.events import NewEvent, announce
from slackwater.store.types import EndReason


class Ending(NamedTuple):
    batch: sa.Row[Any]
    failure: Failure | None = None
    """Set when no item succeeded, or when the batch ended early."""
    cut_short: bool = False


def announce_end(connection: sa.Connection, batch: sa.Row[Any], failure: Failure) -> None:
    announce_ends(connection, [Ending(batch, failure)])


def announce_ends(connection: sa.Connection, endings: Sequence[Ending]) -> None:
    announce(connection, [event for ending in endings for event in _events(*ending)])


def _events(batch: sa.Row[Any], failure: Failure | None, cut_short: bool) -> Iterator[NewEvent]:
    yield NewEvent(batch, EventType.FAILED if failure else EventType.SUCCEEDED, failure)
    if batch.api == "batch":
        outcome = {EndReason.INVALID.value: "failed", None: "completed"}.get(batch.ending, batch.ending)
        yield NewEvent(batch, EventType(f"batch.{outcome}"))
    elif batch.api == "response":
        outcome = "failed" if failure else "incomplete" if cut_short else "completed"
        yield NewEvent(batch, EventType(f"response.{'cancelled' if batch.ending == EndReason.CANCELLED else outcome}"))
