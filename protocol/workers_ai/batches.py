"""What a client reads about a batch: Workers AI's submit and poll answers, and our additions to them."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from slackwater.core.errors import Failure
from slackwater.core.holds import Cause, Hold
from slackwater.core.results import RequestOutput, Usage
from slackwater.protocol.common.errors import WorkersAIError
from slackwater.protocol.openai.completion_objects import ResponseMeta, TokenUsage
from slackwater.protocol.workers_ai.run import Envelope, run_output


class Progress(Struct):
    total: int
    succeeded: int
    failed: int
    cancelled: int
    pending: int


def moment(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


class BatchHold(Struct):
    """Why a batch is not moving."""

    cause: Cause
    message: str
    remedy: str
    since: datetime
    until: datetime | None
    """When the hold ends by itself, if that is known."""

    @classmethod
    def of(cls, hold: Hold | None) -> "BatchHold | None":
        if hold is None:
            return None
        return cls(hold.cause, hold.message, hold.remedy, datetime.fromtimestamp(hold.since, UTC), moment(hold.until))


class Queued(Struct):
    """The response to a submit."""

    status: Literal["queued"]
    request_id: str
    model: str
    warning: str | UnsetType = UNSET
    """Present if the batch is not expected to meet its deadline, or if its account's budget is spent."""


class Pending(Struct):
    """The response to a poll until the batch ends. Clients take any other status, or `responses`, for the end."""

    status: Literal["queued", "running"]
    request_id: str
    model: str
    progress: Progress
    hold: BatchHold | UnsetType = UNSET
    """Present while the batch is not moving."""
    seconds_left: float | UnsetType = UNSET
    """An estimate. A held batch has none."""
    warning: str | UnsetType = UNSET


# A failed item's `result` is `{}`, because typed clients need an object. msgspec cannot describe that union itself.
_OUTPUT_OR_EMPTY = {
    "anyOf": [
        *({"$ref": f"#/components/schemas/{name}Output"} for name in ("Run", "Encode")),
        {"type": "object", "maxProperties": 0},
    ]
}


class ItemResponse(Struct):
    id: int
    result: Annotated[Any, Meta(extra_json_schema=_OUTPUT_OR_EMPTY)]
    success: bool
    external_reference: str | None
    error: WorkersAIError | UnsetType = UNSET


def item_response(
    batch: ResponseMeta, index: int, reference: str | None, outcome: RequestOutput | Failure
) -> ItemResponse:
    if isinstance(outcome, Failure):
        return ItemResponse(index, {}, False, reference, WorkersAIError.of(outcome))
    meta = ResponseMeta(f"{batch.id}-{index}", batch.created, batch.model)
    return ItemResponse(index, run_output(meta, outcome), True, reference)


class Finished(Struct):
    """The response to a poll once every item has a result. The results are in the order of the submit."""

    responses: list[ItemResponse]
    usage: TokenUsage


def json_around_responses(usage: Usage, wrap: Callable[[Any], object] = Envelope) -> tuple[bytes, bytes]:
    """A finished poll's JSON before its first item and after its last, so that the items can be streamed."""
    before, opening, after = msgspec.json.encode(wrap(Finished([], TokenUsage.of(usage)))).partition(b"[")
    return before + opening, after


BatchState = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class BatchInfo(Struct):
    request_id: str
    model: str
    status: BatchState
    progress: Progress
    usage: TokenUsage
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    cost: float | None = None
    """In dollars, as it was billed. Null if the model had no prices."""
    priority: int = 0
    not_before: datetime | None = None
    deadline: datetime | None = None
    expired: bool = False
    """The deadline ended the batch. Its `status` is then `cancelled`."""
    hold: BatchHold | None = None
    seconds_left: float | None = None
    """An estimate. A held batch has none."""
    warning: str | None = None
    """Set if the batch is not expected to meet its deadline."""


class Deleted(Struct):
    request_id: str
    deleted: bool = True


class BatchPage(Struct):
    """Newest first. Pass the last `request_id` as `after` for the next page."""

    batches: list[BatchInfo]
    has_more: bool


class ResponsePage(Struct):
    """Results in the order in which they finished. Pass `cursor` as `after` until `done` is true."""

    responses: list[ItemResponse]
    cursor: int
    done: bool
