"""Each dialect's events, as the bodies of webhooks."""

import uuid
from datetime import UTC, datetime

import msgspec

from slackwater.core.events import BUDGET_EVENTS, OPENAI_EVENTS, BudgetState, Event
from slackwater.protocol.common.errors import workers_ai_error
from slackwater.protocol.openai.ids import openai_id


def encode_event(event: Event, subscription: str) -> bytes:
    """The same event and subscription always give the same bytes, so every attempt carries one body."""
    if event.type in (*OPENAI_EVENTS, *BUDGET_EVENTS):
        own_id = uuid.uuid5(uuid.UUID(event.batch), event.type).hex
        data: object = event.budget or BudgetState("test", "", 0.0, 0.0)
        if event.type in OPENAI_EVENTS:
            data = {"id": openai_id("batch" if event.type.startswith("batch") else "resp", event.batch)}
        when = int(event.created_at)
        return msgspec.json.encode(
            {"id": f"evt_{own_id}", "object": "event", "type": event.type, "created_at": when, "data": data}
        )
    payload: dict[str, str | int] = {"requestId": event.batch}
    if event.failure is not None:
        status, envelope = workers_ai_error(event.failure)
        payload |= {"message": event.failure.message, "internalCode": envelope.errors[0].code, "httpCode": status}
    timestamp = datetime.fromtimestamp(event.created_at, UTC).isoformat(timespec="milliseconds")
    return msgspec.json.encode(
        {
            "type": event.type,
            "source": {"type": "workersAi.model", "modelName": event.model},
            "payload": payload,
            "metadata": {
                "accountId": event.account,
                "eventSubscriptionId": subscription,
                "eventSchemaVersion": 1,
                "eventTimestamp": timestamp.replace("+00:00", "Z"),
            },
        }
    )
