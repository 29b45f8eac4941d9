"""What happens to a batch, as it is announced."""

from dataclasses import dataclass
from enum import StrEnum

from slackwater.core.errors import Failure


class EventType(StrEnum):
    """These values are stored: add to them, never rename one."""

    QUEUED = "cf.workersAi.model.batch.queued"
    SUCCEEDED = "cf.workersAi.model.batch.succeeded"
    FAILED = "cf.workersAi.model.batch.failed"
    TEST = "slackwater.webhook.test"


BATCH_EVENTS = (EventType.QUEUED, EventType.SUCCEEDED, EventType.FAILED)
"""What an endpoint can subscribe to."""


@dataclass(frozen=True, slots=True)
class Event:
    type: EventType
    account: str
    model: str
    batch: str
    created_at: float
    failure: Failure | None = None
    """Why the batch failed; set for `FAILED` alone."""
