"""Workers AI's batch events, as the bodies of webhooks."""

from datetime import UTC, datetime

import msgspec

from slackwater.core.events import Event
from slackwater.protocol.errors import workers_ai_error


def encode_event(event: Event, subscription: str) -> bytes:
    """The same event and subscription always give the same bytes, so every attempt carries one body."""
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
