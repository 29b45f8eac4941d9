"""Cloudflare's event subscriptions, and pulling from their queues."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import UNSET, Struct, UnsetType
from pydantic import Field

from slackwater.protocol.common.body import Body, optional, required

EVENT_PREFIX = "cf.workersAi.model."
QUEUE_ID = r"^[A-Za-z0-9_-]{1,64}$"
_HALF_A_DAY_S = 12 * 3600
_AT_MOST_100 = Field(max_length=100, fail_fast=True)


class Source(Body):
    type: Literal["workersAi.model"] = required('"workersAi.model"')
    model_name: str | None = optional(
        "a model's name or alias; without it, every model", pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,256}$"
    )


class Destination(Body):
    type: Literal["queues.queue"] = required('"queues.queue"')
    queue_id: str = required("1 to 64 letters, digits, dashes and underscores", pattern=QUEUE_ID)
    url: str | None = optional("the URL of a Cloudflare Queue's messages; without it, the queue is pulled from here")
    token: str | None = optional("an API token that may write to that queue", pattern=r"^[!-~]{1,512}$")


class SubscriptionFields(Body):
    """Creating a subscription needs `destination` and `events`. In an update, omitted fields keep their values."""

    name: str | None = optional("a string of at most 256 characters", max_length=256)
    enabled: bool | None = optional("true or false")
    source: Source | None = optional('an object such as {"type": "workersAi.model", "model_name": "NAME"}')
    destination: Destination | None = optional('an object such as {"type": "queues.queue", "queue_id": "jobs"}')
    events: Annotated[list[Literal["batch.queued", "batch.succeeded", "batch.failed"]], _AT_MOST_100] | None = optional(
        "a list of one or more of batch.queued, batch.succeeded and batch.failed", min_length=1
    )


class ShownSource(Struct):
    type: str
    model_name: str | None


class ShownDestination(Struct):
    type: str
    queue_id: str
    url: str | UnsetType = UNSET


class SubscriptionObject(Struct):
    id: str
    name: str
    enabled: bool
    source: ShownSource
    destination: ShownDestination
    events: list[str]
    created_at: datetime
    modified_at: datetime


_LEASE_MS = "a number of milliseconds from 1 to 43,200,000; the default is 30,000"


class Pull(Body):
    batch_size: float | None = optional("a number from 1 to 100; the default is 5", ge=1, le=100)
    visibility_timeout_ms: float | None = optional(_LEASE_MS, ge=1, le=1000 * _HALF_A_DAY_S)
    visibility_timeout: float | None = optional(_LEASE_MS, ge=1, le=1000 * _HALF_A_DAY_S)


class PulledMessage(Struct):
    id: str
    body: str
    attempts: int
    timestamp_ms: int
    lease_id: str
    metadata: dict[str, str]


class Pulled(Struct):
    message_backlog_count: int
    messages: list[PulledMessage]


class Lease(Body):
    lease_id: str = required("a string, as the pull gave it")
    delay_seconds: float | None = optional("a number from 0 to 43,200", ge=0, le=_HALF_A_DAY_S)


class Ack(Body):
    acks: Annotated[list[Lease], _AT_MOST_100] | None = optional(
        'a list of at most 100 objects such as {"lease_id": "1.1"}'
    )
    retries: Annotated[list[Lease], _AT_MOST_100] | None = optional(
        'a list of at most 100 objects such as {"lease_id": "1.1"}'
    )


class Acked(Struct, rename="camel"):
    ack_count: int
    retry_count: int
    warnings: dict[str, str]
