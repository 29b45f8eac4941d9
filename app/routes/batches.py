"""Reading, cancelling and deleting batches: Workers AI's poll, and the routes that we add to it."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response

from slackwater.app.batches.results import progress_of, rendered, response_writer, responses_in_order, state_of
from slackwater.app.http_io import Caller, Pieces, chunked_response, json_response, threaded
from slackwater.app.openapi import route_spec
from slackwater.core.requests import Tier
from slackwater.protocol.common.errors import ErrorEnvelope
from slackwater.protocol.common.limits import MB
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
from slackwater.store import Store
from slackwater.store.queue.batches import UnreadPage
from slackwater.store.types import Batch, BatchStatus

router = APIRouter(prefix="/batches", tags=["Batches"])

MAX_PAGE_BYTES = 32 * MB
"""Of stored results, in one page of `/results`. A page always has one result, however large."""


Wrap = Callable[[Any], object]
"""Puts a result in its envelope, or leaves it bare."""


async def poll(caller: Caller, batch_id: str, wrap: Wrap = Envelope) -> Response:
    batch = await caller.query(caller.gateway.store.batches.get, caller.key.account, batch_id)
    if batch.status is BatchStatus.ENDED:
        return await chunked_response(caller, _finished(caller.gateway.store, batch, wrap))
    running = batch.status is BatchStatus.RUNNING
    pending = Pending("running" if running else "queued", batch.id, batch.requested_model, progress_of(batch))
    return json_response(wrap(pending))


def _finished(store: Store, batch: Batch, wrap: Wrap) -> Pieces:
    before, after = json_around_responses(batch.usage, wrap)
    yield before
    yield from responses_in_order(store, batch, b",")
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
    batches = await caller.query(
        caller.gateway.store.batches.list, caller.key.account, limit=limit + 1, after=after, model=model
    )
    return json_response(Envelope(BatchPage([_info(caller, batch) for batch in batches[:limit]], len(batches) > limit)))


@router.get("/{request_id}", openapi_extra=route_spec(Envelope[BatchInfo], ErrorEnvelope))
@threaded
def get_batch(request_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return json_response(Envelope(_info(caller, caller.gateway.store.batches.get(caller.key.account, request_id))))


@router.post("/{request_id}/cancel", openapi_extra=route_spec(Envelope[BatchInfo], ErrorEnvelope))
@threaded
def cancel_batch(request_id: str, request: Request) -> Response:
    """Finished items keep their results. A batch that has already ended stays as it is."""
    caller = Caller.of(request)
    return json_response(Envelope(_info(caller, caller.gateway.store.batches.cancel(caller.key.account, request_id))))


@router.delete("/{request_id}", openapi_extra=route_spec(Envelope[Deleted], ErrorEnvelope))
@threaded
def delete_batch(request_id: str, request: Request) -> Response:
    """A running batch is cancelled first. Its prompts and results are then purged in the background."""
    caller = Caller.of(request)
    caller.gateway.store.batches.delete(caller.key.account, request_id)
    return json_response(Envelope(Deleted(request_id)))


@router.get("/{request_id}/results", openapi_extra=route_spec(Envelope[ResponsePage], ErrorEnvelope))
async def read_results(
    request_id: str,
    request: Request,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[int, Query(ge=0, description="The `cursor` of the page before.")] = 0,
) -> Response:
    """The results so far, while the batch runs or afterwards."""
    caller = Caller.of(request)
    return await chunked_response(caller, _results_page(caller, request_id, after, limit))


def _results_page(caller: Caller, batch_id: str, cursor: int, limit: int) -> Pieces:
    batches, done = caller.gateway.store.batches, False
    batch = batches.get(caller.key.account, batch_id)

    def pages() -> Iterator[UnreadPage]:
        nonlocal cursor, done
        rows = size = 0
        while rows < limit and not done:
            page = batches.page_after(batch.account, batch.id, cursor, limit - rows)
            if rows and size + page.size > MAX_PAGE_BYTES:
                return
            cursor, done, rows, size = page.cursor, page.done, rows + page.rows, size + page.size
            if not page.rows:
                return
            yield page

    def around_responses() -> tuple[bytes, bytes, bytes]:
        return msgspec.json.encode(Envelope(ResponsePage([], cursor, done))).partition(b"[")

    yield b"".join(around_responses()[:2])
    yield from rendered(pages(), response_writer(batch, b","))
    yield around_responses()[2]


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
