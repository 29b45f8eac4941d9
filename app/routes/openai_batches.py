"""OpenAI's batches."""

import asyncio
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response

from slackwater.app.exchange import Caller, idempotency_of, json_response, read_json
from slackwater.app.openapi import described
from slackwater.core.errors import Kind, RequestError
from slackwater.protocol.batch_objects import BatchObject, Details, LineErrors, NewBatch, RequestCounts
from slackwater.protocol.errors import OpenAIErrorBody
from slackwater.protocol.ids import Page, batch_id_of, openai_id, page_of
from slackwater.protocol.response_objects import InputOutputUsage
from slackwater.protocol.schema import validate
from slackwater.store.files import result_file_id
from slackwater.store.types import Batch, BatchStatus, Ending, Origin

router = APIRouter(prefix="/v1/batches", tags=["OpenAI"])

# Each status, with the times that it sets. A batch passes through the first of two in no time.
_ENDINGS = {
    None: ("finalizing", "completed"),
    Ending.CANCELLED: ("cancelling", "cancelled"),
    Ending.EXPIRED: ("expired",),
    Ending.INVALID: ("failed",),
}


@router.post("", openapi_extra=described(BatchObject, OpenAIErrorBody, body=NewBatch))
async def create_batch(request: Request) -> Response:
    """The batch is stored at once. Its file is read afterwards, while it is `validating`."""
    caller, new = Caller.of(request), await read_json(request, lambda value: validate(NewBatch, value))
    details = msgspec.json.encode(Details(new.input_file_id, new.endpoint, new.completion_window, new.metadata))
    asked_s = new.output_expires_after.seconds if new.output_expires_after else None
    keep_s = min(filter(None, (asked_s, caller.gateway.settings.retention_days * 86400)), default=None)
    arguments = new.input_file_id, Origin("batch", details, new.window_s), keep_s, idempotency_of(request, [details])
    batch = await asyncio.to_thread(caller.gateway.store.validation.open, caller.key, *arguments)
    if batch.status is BatchStatus.VALIDATING:
        caller.gateway.validator.start(batch)
    return json_response(_shown(batch))


@router.get("", openapi_extra=described(Page[BatchObject], OpenAIErrorBody))
def list_openai_batches(
    request: Request, limit: Annotated[int, Query(ge=1, le=100)] = 20, after: str | None = None
) -> Response:
    """Newest first."""
    caller = Caller.of(request)
    last = None if after is None else _find(caller, after).id
    batches = caller.gateway.store.batches.list(caller.key.account, limit=limit + 1, after=last, api="batch")
    return json_response(page_of([_shown(batch) for batch in batches[:limit]], len(batches) > limit))


@router.get("/{batch_id}", openapi_extra=described(BatchObject, OpenAIErrorBody))
def get_openai_batch(batch_id: str, request: Request) -> Response:
    return json_response(_shown(_find(Caller.of(request), batch_id)))


@router.post("/{batch_id}/cancel", openapi_extra=described(BatchObject, OpenAIErrorBody))
def cancel_openai_batch(batch_id: str, request: Request) -> Response:
    """Finished lines stay in the output file. The answer says `cancelling`, as OpenAI's does, but it has ended."""
    caller = Caller.of(request)
    before = _find(caller, batch_id)
    shown = _shown(caller.gateway.store.batches.cancel(caller.key.account, before.id))
    if shown.status != "cancelled":
        raise RequestError(Kind.CONFLICT, f"The batch cannot be cancelled, because its status is {shown.status}.")
    if before.ending is None:
        shown.status, shown.cancelled_at = "cancelling", None
    return json_response(shown)


def _find(caller: Caller, batch_id: str) -> Batch:
    if batch := caller.gateway.store.batches.made_by("batch", caller.key.account, batch_id_of("batch", batch_id)):
        return batch
    raise RequestError(Kind.NOT_FOUND, "No batch has this id; list the batches to see theirs.")


def _shown(batch: Batch) -> BatchObject:
    failed = batch.failed + batch.cancelled
    shown = BatchObject(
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
        for status in _ENDINGS[batch.ending]:
            shown.status = status
            setattr(shown, f"{status}_at", int(batch.ended_at))
    return shown
