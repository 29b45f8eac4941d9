"""The events that webhooks announce: those in a batch's life, and those of an account's budget."""

from dataclasses import dataclass
from enum import StrEnum

from slackwater.core.errors import Failure


class EventType(StrEnum):
    """These values are stored: add to them, never rename one."""

    QUEUED = "cf.workersAi.model.batch.queued"
    SUCCEEDED = "cf.workersAi.model.batch.succeeded"
    FAILED = "cf.workersAi.model.batch.failed"
    TEST = "slackwater.webhook.test"
    BATCH_COMPLETED = "batch.completed"
    BATCH_FAILED = "batch.failed"
    BATCH_EXPIRED = "batch.expired"
    BATCH_CANCELLED = "batch.cancelled"
    RESPONSE_COMPLETED = "response.completed"
    RESPONSE_FAILED = "response.failed"
    RESPONSE_CANCELLED = "response.cancelled"
    RESPONSE_INCOMPLETE = "response.incomplete"
    BUDGET_WARNING = "slackwater.budget.warning"
    BUDGET_EXHAUSTED = "slackwater.budget.exhausted"


BATCH_EVENTS = (EventType.QUEUED, EventType.SUCCEEDED, EventType.FAILED)
"""Workers AI's event types, which every batch emits."""
OPENAI_EVENTS = tuple(kind for kind in EventType if kind.startswith(("batch.", "response.")))
"""A batch that was made through OpenAI's API also emits one of these when it ends."""
BUDGET_EVENTS = (EventType.BUDGET_WARNING, EventType.BUDGET_EXHAUSTED)
ENDPOINT_EVENTS = (*BATCH_EVENTS, *OPENAI_EVENTS, *BUDGET_EVENTS)


@dataclass(frozen=True, slots=True)
class BudgetState:
    """An account's month, in dollars. The field names are both the stored format and the webhook's."""

    account: str
    month: str
    monthly_budget: float
    spent: float


@dataclass(frozen=True, slots=True)
class Event:
    type: EventType
    account: str
    model: str
    batch: str
    created_at: float
    failure: Failure | None = None
    """Why the batch failed; set for `FAILED` alone."""
    budget: BudgetState | None = None
    """Set for `BUDGET_EVENTS`, unless the event is a test."""
