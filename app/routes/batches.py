"""Reading, cancelling and deleting batches: Workers AI's poll, and the routes that we add to it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from anyio import to_thread
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from slackwater.app.exchange import Caller, json_response
from slackwater.app.gateway import Gateway
from slackwater.app.openapi import described
from slackwater.core.requests import Tier
from slackwater.protocol.answers import Stamp, TokenUsage
from slackwater.protocol.batches import (
    BatchInfo,
    BatchPage,
    BatchState,
    Deleted,
    ItemResponse,
    Pending,
    Progress,
    ResponsePage,
    around_responses,
    item_response,
)
from slackwater.protocol.errors import ErrorEnvelope
from slackwater.protocol.workers_ai import Envelope
from slackwater.store.types import Batch, BatchStatus, Ending, Result

router = APIRouter(prefix="/batches", tags=["Batches"])

_PIECE_BYTES = 256 << 10
_BULK_ITEMS = 1000


Wrap = Callable[[Any], object]
"""Puts a result in its envelope, or leaves it bare."""


async def poll(caller: Caller, batch_id: str, wrap: Wrap = Envelope) -> Response:
    batch = await asyncio.to_thread(caller.gateway.store.batches.get, caller.key.account, batch_id)
    if batch.status is BatchStatus.ENDED:
        return StreamingResponse(_finished(caller, batch, wrap), media_type="application/json")
    running = batch.status is BatchStatus.RUNNING
    pending = Pending("running" if running else "queued", batch.id, batch.requested_model, progress_of(batch))
    return json_response(wrap(pending))


async def _finished(caller: Caller, batch: Batch, wrap: Wrap) -> AsyncIterator[bytes]:
    before, after = around_responses(batch.usage, wrap)
    yield before
    async for piece in encoded_results(caller.gateway, batch, b","):
        yield piece
    yield after


def encoded_results(gateway: Gateway, batch: Batch, separator: bytes) -> AsyncIterator[bytes]:
    results = gateway.store.batches.results_in_order(batch.account, batch.id)
    lines = (separator * bool(count) + msgspec.json.encode(_item(batch, each)) for count, each in enumerate(results))
    return in_pieces(gateway, batch, lines)


async def in_pieces(gateway: Gateway, batch: Batch, lines: Iterator[bytes]) -> AsyncIterator[bytes]:
    """A piece at a time and in a thread, so that memory does not grow with the batch and sync requests go on."""

    def next_piece() -> bytes:
        pause = gateway.pacer.start(time.monotonic())
        piece = bytearray()
        for line in lines:
            piece += line
            pause()
            if len(piece) >= _PIECE_BYTES:
                break
        return bytes(piece)

    limiter = gateway.bulk_threads if batch.total > _BULK_ITEMS else None
    while piece := await to_thread.run_sync(next_piece, limiter=limiter):
        yield piece


@router.get("", openapi_extra=described(Envelope[BatchPage], ErrorEnvelope))
async def list_batches(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    after: Annotated[str | None, Query(description="The last `request_id` of the page before.")] = None,
    model: str | None = None,
) -> Response:
    caller = Caller.of(request)
    if model is not None:
        model = (await caller.model(model)).name
    batches = await asyncio.to_thread(
        caller.gateway.store.batches.list, caller.key.account, limit=limit + 1, after=after, model=model
    )
    return json_response(Envelope(BatchPage([_info(caller, batch) for batch in batches[:limit]], len(batches) > limit)))


@router.get("/{request_id}", openapi_extra=described(Envelope[BatchInfo], ErrorEnvelope))
def get_batch(request_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return json_response(Envelope(_info(caller, caller.gateway.store.batches.get(caller.key.account, request_id))))


@router.post("/{request_id}/cancel", openapi_extra=described(Envelope[BatchInfo], ErrorEnvelope))
def cancel_batch(request_id: str, request: Request) -> Response:
    """Finished items keep their results. A batch that has already ended stays as it is."""
    caller = Caller.of(request)
    return json_response(Envelope(_info(caller, caller.gateway.store.batches.cancel(caller.key.account, request_id))))


@router.delete("/{request_id}", openapi_extra=described(Envelope[Deleted], ErrorEnvelope))
def delete_batch(request_id: str, request: Request) -> Response:
    """A batch that is still running is cancelled first. Its prompts and results are then purged in the background."""
    caller = Caller.of(request)
    caller.gateway.store.batches.delete(caller.key.account, request_id)
    return json_response(Envelope(Deleted(request_id)))


@router.get("/{request_id}/results", openapi_extra=described(Envelope[ResponsePage], ErrorEnvelope))
def read_results(
    request_id: str,
    request: Request,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[int, Query(ge=0, description="The `cursor` of the page before.")] = 0,
) -> Response:
    """The results so far, while the batch runs or afterwards."""
    caller = Caller.of(request)
    batches = caller.gateway.store.batches
    batch = batches.get(caller.key.account, request_id)
    page = batches.results(caller.key.account, request_id, after=after, limit=limit)
    responses = [_item(batch, result) for result in page.results]
    return json_response(Envelope(ResponsePage(responses, page.cursor, page.done)))


def _item(batch: Batch, result: Result) -> ItemResponse:
    stamp = Stamp(batch.id, int(batch.created_at), batch.requested_model)
    return item_response(stamp, result.index, result.external_reference, result.outcome)


def progress_of(batch: Batch) -> Progress:
    return Progress(batch.total, batch.succeeded, batch.failed, batch.cancelled, batch.pending)


def state_of(batch: Batch) -> BatchState:
    if batch.status is not BatchStatus.ENDED:
        return "running" if batch.status is BatchStatus.RUNNING else "queued"
    if batch.ending in (Ending.CANCELLED, Ending.EXPIRED):
        return "cancelled"
    return "succeeded" if batch.succeeded else "failed"


def _info(caller: Caller, batch: Batch) -> BatchInfo:
    def moment(seconds: float | None) -> datetime | None:
        return None if seconds is None else datetime.fromtimestamp(seconds, UTC)

    model = caller.gateway.directory.models.get(batch.model)
    return BatchInfo(
        request_id=batch.id,
        model=batch.requested_model,
        status=state_of(batch),
        progress=progress_of(batch),
        usage=TokenUsage.of(batch.usage),
        created_at=datetime.fromtimestamp(batch.created_at, UTC),
        started_at=moment(batch.started_at),
        ended_at=moment(batch.ended_at),
        cost=model.prices.nanodollars(batch.usage, Tier.BATCH) / 1e9 if model and model.prices else None,
    )
