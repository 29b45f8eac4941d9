"""OpenAI's batches."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response

from slackwater.app.batches.results import budget_warning
from slackwater.app.bodies import read_body
from slackwater.app.http_io import Caller, idempotency_of, json_response, threaded
from slackwater.app.openapi import route_spec
from slackwater.core.errors import Kind, RequestError
from slackwater.protocol.common.errors import OpenAIErrorBody
from slackwater.protocol.common.forwarding import trace_headers
from slackwater.protocol.common.schedule import PriorityPatch
from slackwater.protocol.openai.batch_objects import BatchDetails, BatchObject, LineErrors, NewBatch, RequestCounts
from slackwater.protocol.openai.ids import batch_id_of, openai_id
from slackwater.protocol.openai.pagination import Page, page_of
from slackwater.protocol.openai.response_objects import InputOutputUsage
from slackwater.store.files import result_file_id
from slackwater.store.reporting.outlook import Outlook
from slackwater.store.types import Batch, BatchStatus, EndReason, OpenAIOrigin

router = APIRouter(prefix="/v1/batches", tags=["OpenAI"])

# By a batch's end reason, the OpenAI statuses whose `*_at` times are set. The last is the batch's status.
_END_STATUSES = {
    None: ("finalizing", "completed"),
    EndReason.CANCELLED: ("cancelling", "cancelled"),
    EndReason.EXPIRED: ("expired",),
    EndReason.INVALID: ("failed",),
}


@router.post("", openapi_extra=route_spec(BatchObject, OpenAIErrorBody, body=NewBatch))
async def create_batch(request: Request) -> Response:
    """The batch is stored at once. Its file is read afterwards, while it is `validating`."""
    caller, new = Caller.of(request), await read_body(request, NewBatch)
    details = msgspec.json.encode(BatchDetails(new.input_file_id, new.endpoint, new.completion_window, new.metadata))
    requested_s = new.output_expires_after.seconds if new.output_expires_after else None
    keep_s = min(filter(None, (requested_s, caller.gateway.settings.retention_days * 86400)), default=None)
    # Stored digests of batches without these two fields must still match.
    timing = [msgspec.json.encode([new.priority, new.not_before])] if new.priority or new.not_before else []
    origin, idempotency = OpenAIOrigin("batch", details), idempotency_of(request, [details, *timing])
    arguments = (caller.key, new.input_file_id, origin, keep_s, idempotency, new.schedule())
    batch = await caller.query(caller.gateway.store.validation.open, *arguments)
    if batch.status is BatchStatus.VALIDATING:
        caller.gateway.validator.start(batch, trace_headers(request.headers))
    return json_response(_batch_object(batch, Outlook(warning=budget_warning(caller.key))))


@router.get("", openapi_extra=route_spec(Page[BatchObject], OpenAIErrorBody))
@threaded
def list_openai_batches(
    request: Request, limit: Annotated[int, Query(ge=1, le=100)] = 20, after: str | None = None
) -> Response:
    """Newest first."""
    caller = Caller.of(request)
    last = None if after is None else _find(caller, after).id
    batches = caller.gateway.store.batches.list(caller.key.account, limit=limit + 1, after=last, api="batch")
    return json_response(page_of(_with_outlooks(caller, batches[:limit]), len(batches) > limit))


@router.get("/{batch_id}", openapi_extra=route_spec(BatchObject, OpenAIErrorBody))
@threaded
def get_openai_batch(batch_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return json_response(_with_outlooks(caller, [_find(caller, batch_id)])[0])


@router.patch("/{batch_id}", openapi_extra=route_spec(BatchObject, OpenAIErrorBody, body=PriorityPatch))
async def change_openai_batch(batch_id: str, request: Request) -> Response:
    """Changes the priority of a batch that has not ended. OpenAI has no such route."""
    caller, patch = Caller.of(request), await read_body(request, PriorityPatch)

    def change() -> BatchObject:
        batch = caller.gateway.store.batches.set_priority(
            caller.key.account, _find(caller, batch_id).id, patch.priority
        )
        return _with_outlooks(caller, [batch])[0]

    return json_response(await caller.query(change))


@router.post("/{batch_id}/cancel", openapi_extra=route_spec(BatchObject, OpenAIErrorBody))
@threaded
def cancel_openai_batch(batch_id: str, request: Request) -> Response:
    """Finished lines stay in the output file.

    The response says `cancelling`, as OpenAI's does, although the batch has already ended.
    """
    caller = Caller.of(request)
    before = _find(caller, batch_id)
    body = _batch_object(caller.gateway.store.batches.cancel(caller.key.account, before.id), Outlook())
    if body.status != "cancelled":
        raise RequestError(Kind.CONFLICT, f"The batch cannot be cancelled, because its status is {body.status}.")
    if before.ending is None:
        body.status, body.cancelled_at = "cancelling", None
    return json_response(body)


def _find(caller: Caller, batch_id: str) -> Batch:
    if batch := caller.gateway.store.batches.find_by_api("batch", caller.key.account, batch_id_of("batch", batch_id)):
        return batch
    raise RequestError(Kind.NOT_FOUND, "No batch has this id; list the batches to see theirs.")


def _with_outlooks(caller: Caller, batches: Sequence[Batch]) -> list[BatchObject]:
    outlooks = caller.gateway.store.outlook.of(batches)
    return [_batch_object(batch, outlooks[batch.id]) for batch in batches]


def _batch_object(batch: Batch, outlook: Outlook) -> BatchObject:
    failed = batch.failed + batch.cancelled
    body = BatchObject(
        **msgspec.json.decode(batch.details or b""),
        id=openai_id("batch", batch.id),
        model=batch.requested_model or None,
        status="in_progress" if batch.total else "validating",
        request_counts=RequestCounts(batch.total, batch.succeeded, failed),
        usage=InputOutputUsage.of(batch.usage),
        errors=msgspec.json.decode(batch.errors, type=LineErrors) if batch.errors else None,
        output_file_id=result_file_id(batch.id, of_failures=False) if batch.succeeded else None,
        error_file_id=result_file_id(batch.id, of_failures=True) if failed else None,
        created_at=int(batch.created_at),
        expires_at=int(batch.deadline) if batch.deadline else None,
        in_progress_at=int(batch.validated_at) if batch.validated_at and batch.total else None,
        priority=batch.priority,
        not_before=None if batch.not_before is None else int(batch.not_before),
        hold=outlook.hold,
        seconds_left=outlook.seconds_left,
        warning=outlook.warning,
    )
    if batch.ended_at is not None:
        for status in _END_STATUSES[batch.ending]:
            body.status = status
            setattr(body, f"{status}_at", int(batch.ended_at))
    return body
