"""Every account's batches, item by item."""

import asyncio
import time
from array import array
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec import Struct

from slackwater.app.admin.estimates import estimate_seconds_left
from slackwater.app.admin.support import Limit, Text, admin_spec, audited_response, store_of
from slackwater.app.batches.pacing import Pause
from slackwater.app.batches.results import progress_of, responses_in_order, state_of
from slackwater.app.http_io import Caller, Pieces, chunked_response, json_response
from slackwater.app.threads import Pool
from slackwater.core.errors import Failure, Kind
from slackwater.core.requests import EncodeRequest, GenerateRequest
from slackwater.core.results import PoolingOutput, RequestOutput, Usage
from slackwater.protocol.common.limits import MB
from slackwater.protocol.common.sse import escape_line_breaks
from slackwater.protocol.openai.batch_objects import LineErrors
from slackwater.protocol.workers_ai.batches import BatchState, ItemResponse, Progress
from slackwater.store import Store
from slackwater.store.reporting.inspection import Filter, Item
from slackwater.store.types import Batch

router = APIRouter(prefix="/batches")

_PAGE_CHARACTERS = 8 * MB


class BatchSummary(Struct):
    id: str
    account: str
    key: str
    model: str
    status: BatchState
    progress: Progress
    usage: Usage
    created_at: float
    ended_at: float | None
    seconds_left: float | None
    """An estimate; null when there is none."""
    problem: str | None = None
    """Why the batch's input file was rejected."""


class ItemSummary(Struct):
    index: int
    external_reference: str | None
    status: Literal["waiting", "running", "succeeded", "failed", "cancelled"]
    input: str
    output: str | None = None
    error: str | None = None
    usage: Usage | None = None
    cut: bool = False
    """True if the input or the output was truncated to `characters`."""


def summaries(store: Store, batches: Sequence[Batch]) -> list[BatchSummary]:
    names, left_s = store.accounts.names(), estimate_seconds_left(store, batches)
    return [
        BatchSummary(
            id=batch.id,
            account=names[batch.account],
            key=batch.key_id,
            model=batch.model,
            status=state_of(batch),
            progress=progress_of(batch),
            usage=batch.usage,
            created_at=batch.created_at,
            ended_at=batch.ended_at,
            seconds_left=left_s.get(batch.id),
            problem=msgspec.json.decode(batch.errors, type=LineErrors).data[0].sentence if batch.errors else None,
        )
        for batch in batches
    ]


@router.get("", openapi_extra=admin_spec(list[BatchSummary]))
def search_batches(
    request: Request, q: Text = "", status: Filter | None = None, model: Text = "", after: Text = "", limit: Limit = 50
) -> Response:
    """Newest first. `q` is the start of a batch's or a key's id, or part of an account's or a model's name."""
    store = store_of(request)
    found = store.inspection.search(limit, text=q.strip(), status=status, model=model, after=after or None)
    return json_response(summaries(store, found))


@router.get("/{request_id}", openapi_extra=admin_spec(BatchSummary))
def inspect_batch(request_id: str, request: Request) -> Response:
    store = store_of(request)
    return json_response(summaries(store, [store.inspection.get(request_id)])[0])


@router.get("/{request_id}/items", openapi_extra=admin_spec(list[ItemSummary]))
def list_items(
    request_id: str,
    request: Request,
    start: Annotated[int, Query(ge=0, lt=2**31, description="The first index.")] = 0,
    only: Literal["failed", "running"] | None = None,
    limit: Limit = 50,
    characters: Annotated[int, Query(ge=1, description="Truncate each input and output to this length.")] = 2000,
) -> Response:
    items = store_of(request).inspection.items(request_id, start, limit, only)
    page: list[ItemSummary] = []
    size = 0
    for item in items:
        page.append(summary := _item_summary(item, characters))
        size += len(summary.input) + len(summary.output or "") + len(summary.external_reference or "")
        if size >= _PAGE_CHARACTERS:
            break
    return json_response(page)


@router.get("/{request_id}/results.jsonl", openapi_extra=admin_spec(ItemResponse))
async def download_results(request_id: str, request: Request) -> Response:
    """One line for each result so far, in the order of the submit."""
    caller, store = Caller.of(request), store_of(request)
    batch = await caller.query(store.inspection.get, request_id)

    def lines() -> Pieces:
        written = False
        for piece in responses_in_order(store, batch, b"\n"):
            written |= isinstance(piece, bytes)
            yield escape_line_breaks(piece) if isinstance(piece, bytes) else piece
        yield b"\n" * written

    headers = {"content-disposition": f'attachment; filename="{batch.id}.jsonl"'}
    return await chunked_response(caller, lines(), "application/jsonl", headers)


@router.post("/{request_id}/cancel", openapi_extra=admin_spec(BatchSummary))
async def cancel_any_batch(request_id: str, request: Request) -> Response:
    store = store_of(request)

    def cancel() -> BatchSummary:
        return summaries(store, [store.batches.cancel(store.inspection.get(request_id).account, request_id)])[0]

    return await audited_response(request, f"Cancelled the batch {request_id}", await asyncio.to_thread(cancel))


@router.post("/{request_id}/retry", openapi_extra=admin_spec(BatchSummary))
async def retry_failed_items(request_id: str, request: Request) -> Response:
    """Queues the failed and cancelled items of an ended batch as a new one, for the same key and webhook."""
    gateway = Caller.of(request).gateway

    def retry(_: Pause) -> BatchSummary:
        retried = gateway.store.inspection.retry(request_id, gateway.settings.min_free_mb * MB)
        return summaries(gateway.store, [retried])[0]

    new = await Caller.of(request).in_thread(Pool.SUBMIT, retry, time.monotonic())
    return await audited_response(request, f"Retried the failed items of {request_id} as {new.id}", new)


@router.delete("/{request_id}", openapi_extra=admin_spec(None))
async def delete_any_batch(request_id: str, request: Request) -> Response:
    store = store_of(request)
    await asyncio.to_thread(lambda: store.batches.delete(store.inspection.get(request_id).account, request_id))
    return await audited_response(request, f"Deleted the batch {request_id}", None)


def _item_summary(item: Item, characters: int) -> ItemSummary:
    input_text, outcome = _input_text(item.request), item.outcome
    summary = ItemSummary(
        item.index, item.external_reference, "running" if item.running else "waiting", input_text[:characters]
    )
    summary.cut = len(input_text) > characters
    if isinstance(outcome, RequestOutput):
        output_text = _output_text(outcome)
        summary.status, summary.output, summary.usage = "succeeded", output_text[:characters], outcome.usage
        summary.cut |= len(output_text) > characters
    elif outcome is not None:
        summary.status, summary.error = "cancelled" if outcome.kind is Kind.CANCELLED else "failed", outcome.message
    return summary


def _output_text(answer: RequestOutput) -> str:
    if isinstance(answer, PoolingOutput):
        vectors = (
            f"{len(vector) // 4} numbers: {', '.join(f'{x:.4f}' for x in array('f', vector[:16]))}, ..."
            for vector in answer.vectors
        )
        return "\n".join([*vectors, *(f"Text {index}: {score:.4f}" for index, score in answer.scores)])
    return "\n\n".join(
        "\n".join(filter(None, [choice.text, *(f"{call.name}({call.arguments})" for call in choice.calls)]))
        for choice in answer.choices
    )


def _input_text(request: GenerateRequest | EncodeRequest | Failure) -> str:
    if isinstance(request, EncodeRequest):
        return "\n".join([f"query: {request.query}"] * (request.query is not None) + list(request.texts))
    if isinstance(request, Failure):
        return request.message
    if request.messages is None:
        return request.text or str(request.token_ids)
    if len(request.messages) == 1:
        return str(request.messages[0]["content"])
    return "\n".join(f"{message['role']}: {message['content']}" for message in request.messages)
