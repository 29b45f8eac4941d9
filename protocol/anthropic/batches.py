"""Anthropic's Message Batches: the body that creates one, and the objects and result lines that a client reads."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct

from slackwater.core.errors import Failure
from slackwater.core.holds import Hold
from slackwater.core.results import Generation
from slackwater.core.schedule import Schedule
from slackwater.core.settings import Settings
from slackwater.protocol.anthropic.errors import anthropic_error
from slackwater.protocol.anthropic.objects import message_object
from slackwater.protocol.anthropic.requests import ParsedMessage, parse_message
from slackwater.protocol.common.body import Body, optional, required, validate
from slackwater.protocol.common.field_errors import field_error, printable
from slackwater.protocol.common.json_reader import read_object
from slackwater.protocol.common.schedule import WINDOW, WINDOW_PATTERN, ScheduleFields
from slackwater.protocol.common.sse import json_line

API: Literal["message_batch"] = "message_batch"
"""The stored `api` of such a batch."""
ID_PREFIX = "msgbatch"

_DEFAULT_WINDOW = "24h"


class MessageBatchItem(Body):
    custom_id: str = required("a string of 1 to 256 characters", min_length=1, max_length=256)
    params: dict[str, Any] = required("an object, as /v1/messages takes it")


class NewMessageBatch(ScheduleFields):
    requests: list[MessageBatchItem] = required('a list of one or more items such as {"custom_id": "a", "params": {}}')
    completion_window: str | None = optional(f"{WINDOW}, by default {_DEFAULT_WINDOW}", pattern=WINDOW_PATTERN)
    webhook_url: str | None = optional("an http or https URL; it is told when the batch is queued and when it ends")
    webhook_secret: str | None = optional("a string that starts with whsec_; without it, the account's secret signs")


@dataclass(frozen=True, slots=True)
class ParsedMessageBatch:
    encoded: dict[str, bytes] = field(repr=False)
    """Each item's `params` by its `custom_id`. As objects, 100,000 of them would cause long GC pauses."""
    models: dict[str, int]
    """Each model that is named, with the index of the first item that names it."""
    schedule: Schedule
    webhook_url: str | None = field(repr=False)
    webhook_secret: str | None = field(repr=False)

    def items(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return ((custom_id, msgspec.msgpack.decode(params)) for custom_id, params in self.encoded.items())


def parse_batch(chunks: Iterable[bytes], settings: Settings, pause: Callable[[], None]) -> ParsedMessageBatch:
    """An item's `params` are checked later, by `parse_item`, so that a fault in them fails that item alone."""
    encoded: dict[str, bytes] = {}
    models: dict[str, int] = {}

    def add(index: int, value: Any) -> None:
        item = validate(MessageBatchItem, value, ("requests", index))
        if item.custom_id in encoded:
            problem = f"repeats `{printable(item.custom_id)}`; give each item a different one"
            raise field_error(("requests", index, "custom_id"), problem)
        encoded[item.custom_id] = msgspec.msgpack.encode(item.params)
        if isinstance(model := item.params.get("model"), str):
            models.setdefault(model, index)
        pause()

    body = validate(NewMessageBatch, read_object(chunks, settings, add))
    if not encoded:
        raise field_error(("requests",), "is empty; send at least one request")
    if not models:
        raise field_error(("requests", 0, "params", "model"), "is missing; send one of the names that /v1/models lists")
    if body.webhook_secret is not None and body.webhook_url is None:
        raise field_error(("webhook_secret",), "needs `webhook_url`; send both or neither")
    body.completion_window = body.completion_window or _DEFAULT_WINDOW
    return ParsedMessageBatch(encoded, models, body.schedule(), body.webhook_url, body.webhook_secret)


def parse_item(params: dict[str, Any]) -> ParsedMessage:
    parsed = parse_message(params)
    if parsed.request_options.stream:
        raise field_error(("stream",), "is not supported in a batch; leave it out")
    if parsed.cache_only:
        raise field_error(("max_tokens",), "must be at least 1 in a batch")
    for name in ScheduleFields.model_fields:
        if params.get(name) is not None:
            raise field_error((name,), "is for the whole batch; move it beside `requests`")
    return parsed


class MessageBatchCounts(Struct):
    processing: int
    succeeded: int
    errored: int
    canceled: int
    expired: int


class MessageBatchObject(Struct, tag="message_batch"):
    id: str
    processing_status: Literal["in_progress", "canceling", "ended"]
    request_counts: MessageBatchCounts
    created_at: datetime
    expires_at: datetime | None
    ended_at: datetime | None
    cancel_initiated_at: datetime | None
    archived_at: None
    results_url: str | None
    priority: int
    """This and the fields after it are additions to Anthropic's."""
    not_before: datetime | None
    hold: Hold | None
    seconds_left: float | None
    warning: str | None


class DeletedMessageBatch(Struct, tag="message_batch_deleted"):
    id: str
    message_batch_id: str


def result_line(
    item_id: str, model: str, custom_id: str | None, outcome: Generation | Failure | Literal["canceled", "expired"]
) -> bytes:
    result: dict[str, object]
    if isinstance(outcome, Generation):
        result = {"type": "succeeded", "message": message_object(item_id, model, outcome, "batch")}
    elif isinstance(outcome, Failure):
        result = {"type": "errored", "error": anthropic_error(outcome)[1]}
    else:
        result = {"type": outcome}
    return json_line({"custom_id": custom_id, "result": result}) + b"\n"
