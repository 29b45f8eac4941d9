"""The events that announce the end of a batch."""

from typing import Any

import sqlalchemy as sa

from slackwater.core.errors import Failure
from slackwater.core.events import EventType
from slackwater.store.types import EndReason
from slackwater.store.webhooks.outbox import announce


def announce_end(
    connection: sa.Connection, batch: sa.Row[Any], failure: Failure | None = None, *, cut_short: bool = False
) -> None:
    """`failure` is set when no item succeeded, or when the batch ended early."""
    announce(connection, batch, EventType.FAILED if failure else EventType.SUCCEEDED, failure)
    if batch.api == "batch":
        outcome = {EndReason.INVALID.value: "failed", None: "completed"}.get(batch.ending, batch.ending)
        announce(connection, batch, EventType(f"batch.{outcome}"))
    elif batch.api == "response":
        outcome = "failed" if failure else "incomplete" if cut_short else "completed"
        announce(
            connection, batch, EventType(f"response.{'cancelled' if batch.ending == EndReason.CANCELLED else outcome}")
        )
