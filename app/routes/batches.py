"""Reading, reordering, cancelling and deleting batches: Workers AI's poll, and the routes that we add to it."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec import UNSET

from slackwater.app.batches.results import progress_of, rendered, response_writer, responses_in_order, state_of
from slackwater.app.bodies import read_body
from slackwater.app.http_io import Caller, Pieces, chunked_response, json_response, threaded
from slackwater.app.openapi import route_spec
from slackwater.protocol.common.errors import ErrorEnvelope
from slackwater.protocol.common.limits import MB
from slackwater.protocol.common.schedule import PriorityPatch
from slackwater.protocol.openai.completion_objects import TokenUsage
from slackwater.protocol.workers_ai.batches import (
    BatchHold,
    BatchInfo,
    BatchPage,
    Deleted,
    Pending,
    ResponsePage,
    json_around_responses,
    moment,
)
from slackwater.protocol.workers_ai.run import Envelope
from slackwater.store import Store
from slackwater.store.queue.batches import UnreadPage
from slackwater.store.reporting.outlook import Outlook
from slackwater.store.types import Batch, BatchStatus, EndReason

router = APIRouter(prefix="/batches", tags=["Batches"])

MAX_PAGE_BYTES = 32 * MB
"""Of stored results, in one page of `/results`. A page always has one result, however large."""


Wrap = Callable[[Any], object]
"""Puts a result in its envelope, or leaves it bare."""


async def poll(caller: Caller, batch_id: str, wrap: Wrap = Envelope) -> Response:
    store = caller.gateway.store

    def read() -> tuple[Batch, Outlook]:
        batch = store.batches.get(caller.key.account, batch_id)
        return batch, store.outlook.of([batch])[batch.id]

    batch, outlook = await caller.query(read)
    if batch.status is BatchStatus.ENDED:
        return await chunked_response(caller, _finished(store, batch, wrap))
    pending = Pending(
        status="running" if batch.status is BatchStatus.RUNNING else "queued",
        request_id=batch.id,
        model=batch.requested_model,
        progress=progress_of(batch),
        hold=BatchHold.of(outlook.hold) or UNSET,
        seconds_left=UNSET if outlook.seconds_left is None else outlook.seconds_left,
        warning=outlook.warning or UNSET,
    )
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
    return json_response(Envelope(BatchPage(await caller.query(_infos, caller, batches[:limit]), len(batches) > limit)))


@router.get("/{request_id}", openapi_extra=route_spec(Envelope[BatchInfo], ErrorEnvelope))
@threaded
def get_batch(request_id: str, request: Request) -> Response:
    caller = Caller.of(request)
    return json_response(Envelope(_info(caller, caller.gateway.store.batches.get(caller.key.account, request_id))))


@router.patch("/{request_id}", openapi_extra=route_spec(Envelope[BatchInfo], ErrorEnvelope, body=PriorityPatch))
async def change_batch(request_id: str, request: Request) -> Response:
    """Changes the priority of a batch that has not ended. Its running items go on."""
    caller, patch = Caller.of(request), await read_body(request, PriorityPatch)
    batch = await caller.query(
        caller.gateway.store.batches.set_priority, caller.key.account, request_id, patch.priority
    )
    return json_response(Envelope(await caller.query(_info, caller, batch)))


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
    return _infos(caller, [batch])[0]


def _infos(caller: Caller, batches: Sequence[Batch]) -> list[BatchInfo]:
    outlooks = caller.gateway.store.outlook.of(batches)
    return [
        BatchInfo(
            request_id=batch.id,
            model=batch.requested_model,
            status=state_of(batch),
            progress=progress_of(batch),
            usage=TokenUsage.of(batch.usage),
            created_at=datetime.fromtimestamp(batch.created_at, UTC),
            started_at=moment(batch.started_at),
            ended_at=moment(batch.ended_at),
            cost=_cost(caller, batch),
            priority=batch.priority,
            not_before=moment(batch.not_before),
            deadline=moment(batch.deadline),
            expired=batch.ending is EndReason.EXPIRED,
            hold=BatchHold.of(outlooks[batch.id].hold),
            seconds_left=outlooks[batch.id].seconds_left,
            warning=outlooks[batch.id].warning,
        )
        for batch in batches
    ]


def _cost(caller: Caller, batch: Batch) -> float | None:
    """Before its first result, a batch of a model that has prices has cost nothing."""
    model = caller.gateway.directory.models.get(batch.model)
    return 0.0 if batch.cost is None and not batch.succeeded and model and model.prices else batch.cost
