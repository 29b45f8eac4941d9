"""OpenAI's batches."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response

from slackwater.app.bodies import read_body
from slackwater.app.http_io import Caller, idempotency_of, json_response, threaded
from slackwater.app.openapi import route_spec
from slackwater.core.errors import Kind, RequestError
from slackwater.protocol.common.errors import OpenAIErrorBody
from slackwater.protocol.common.forwarding import trace_headers
from slackwater.protocol.openai.batch_objects import BatchDetails, BatchObject, LineErrors, NewBatch, RequestCounts
from slackwater.protocol.openai.ids import batch_id_of, openai_id
from slackwater.protocol.openai.pagination import Page, page_of
from slackwater.protocol.openai.response_objects import InputOutputUsage
from slackwater.store.files import result_file_id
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
    arguments = (
        new.input_file_id,
        OpenAIOrigin("batch", details, new.window_s),
        keep_s,
        idempotency_of(request, [details]),
    )
    batch = await caller.query(caller.gateway.store.validation.open, caller.key, *arguments)
    if batch.status is BatchStatus.VALIDATING:
        caller.gateway.validator.start(batch, trace_headers(request.headers))
    return json_response(_batch_object(batch))


@router.get("", openapi_extra=route_spec(Page[BatchObject], OpenAIErrorBody))
@threaded
def list_openai_batches(
    request: Request, limit: Annotated[int, Query(ge=1, le=100)] = 20, after: str | None = None
) -> Response:
    """Newest first."""
    caller = Caller.of(request)
    last = None if after is None else _find(caller, after).id
    batches = caller.gateway.store.batches.list(caller.key.account, limit=limit + 1, after=last, api="batch")
    return json_response(page_of([_batch_object(batch) for batch in batches[:limit]], len(batches) > limit))


@router.get("/{batch_id}", openapi_extra=route_spec(BatchObject, OpenAIErrorBody))
@threaded
def get_openai_batch(batch_id: str, request: Request) -> Response:
    return json_response(_batch_object(_find(Caller.of(request), batch_id)))


@router.post("/{batch_id}/cancel", openapi_extra=route_spec(BatchObject, OpenAIErrorBody))
@threaded
def cancel_openai_batch(batch_id: str, request: Request) -> Response:
    """Finished lines stay in the output file.

    The response says `cancelling`, as OpenAI's does, although the batch has already ended.
    """
    caller = Caller.of(request)
    before = _find(caller, batch_id)
    body = _batch_object(caller.gateway.store.batches.cancel(caller.key.account, before.id))
    if body.status != "cancelled":
        raise RequestError(Kind.CONFLICT, f"The batch cannot be cancelled, because its status is {body.status}.")
    if before.ending is None:
        body.status, body.cancelled_at = "cancelling", None
    return json_response(body)


def _find(caller: Caller, batch_id: str) -> Batch:
    if batch := caller.gateway.store.batches.find_by_api("batch", caller.key.account, batch_id_of("batch", batch_id)):
        return batch
    raise RequestError(Kind.NOT_FOUND, "No batch has this id; list the batches to see theirs.")


def _batch_object(batch: Batch) -> BatchObject:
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
    )
    if batch.ended_at is not None:
        for status in _END_STATUSES[batch.ending]:
            body.status = status
            setattr(body, f"{status}_at", int(batch.ended_at))
    return body
