"""Reading, cancelling and deleting batches: Workers AI's poll, and the routes that we add to it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from slackwater.app.batches.results import encoded_results, progress_of, response_of, state_of
from slackwater.app.http_io import Caller, json_response
from slackwater.app.openapi import route_spec
from slackwater.core.requests import Tier
from slackwater.protocol.common.errors import ErrorEnvelope
from slackwater.protocol.openai.completion_objects import TokenUsage
from slackwater.protocol.workers_ai.batches import (
    BatchInfo,
    BatchPage,
    Deleted,
    Pending,
    ResponsePage,
    json_around_responses,
)
from slackwater.protocol.workers_ai.run import Envelope
from slackwater.store.types import Batch, BatchStatus

router = APIRouter(prefix="/batches", tags=["Batches"])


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
    before, after = json_around_responses(batch.usage, wrap)
    yield before
    async for chunk in encoded_results(caller.gateway, batch, b","):
        yield chunk
    yield after


@router.get("", openapi_extra=route_spec(Envelope[BatchPage], ErrorEnvelope))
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


@router.get("/{request_id}", openapi_extra=route_spec(Envelope[BatchInfo], ErrorEnvelope))
def get_batch(request_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return json_response(Envelope(_info(caller, caller.gateway.store.batches.get(caller.key.account, request_id))))


@router.post("/{request_id}/cancel", openapi_extra=route_spec(Envelope[BatchInfo], ErrorEnvelope))
def cancel_batch(request_id: str, request: Request) -> Response:
    """Finished items keep their results. A batch that has already ended stays as it is."""
    caller = Caller.of(request)
    return json_response(Envelope(_info(caller, caller.gateway.store.batches.cancel(caller.key.account, request_id))))


@router.delete("/{request_id}", openapi_extra=route_spec(Envelope[Deleted], ErrorEnvelope))
def delete_batch(request_id: str, request: Request) -> Response:
    """A running batch is cancelled first. Its prompts and results are then purged in the background."""
    caller = Caller.of(request)
    caller.gateway.store.batches.delete(caller.key.account, request_id)
    return json_response(Envelope(Deleted(request_id)))


@router.get("/{request_id}/results", openapi_extra=route_spec(Envelope[ResponsePage], ErrorEnvelope))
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
    responses = [response_of(batch, result) for result in page.results]
    return json_response(Envelope(ResponsePage(responses, page.cursor, page.done)))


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
