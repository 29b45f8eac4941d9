"""Every account's batches, item by item."""

import asyncio
import time
from array import array
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec import Struct

from slackwater.app.admin.support import Limit, Text, admin_spec, audited_response, count_of, store_of
from slackwater.app.batches.pacing import Pause
from slackwater.app.batches.results import progress_of, responses_in_order, state_of
from slackwater.app.bodies import read_body
from slackwater.app.http_io import Caller, Pieces, chunked_response, json_response
from slackwater.app.threads import Pool
from slackwater.core.errors import Failure, Kind
from slackwater.core.holds import Hold
from slackwater.core.requests import EncodeRequest, GenerateRequest
from slackwater.core.results import PoolingOutput, RequestOutput, Usage
from slackwater.protocol.anthropic import batches as message_batches
from slackwater.protocol.common.limits import MB
from slackwater.protocol.common.schedule import PriorityPatch
from slackwater.protocol.common.sse import escape_line_breaks
from slackwater.protocol.openai.batch_objects import LineErrors
from slackwater.protocol.openai.ids import openai_id
from slackwater.protocol.workers_ai.batches import BatchState, ItemResponse, Progress
from slackwater.store import Store
from slackwater.store.accounts.audit import describe_change
from slackwater.store.reporting.inspection import Filter, Item, Retry, describe_invalid
from slackwater.store.types import Batch, BatchStatus, EndReason

router = APIRouter(prefix="/batches")

_PAGE_CHARACTERS = 8 * MB
_OPENAI_PREFIXES = {"batch": "batch", "response": "resp"}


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
    """An estimate; null when there is none, as for a held batch."""
    problem: str | None = None
    """Why the batch's input file was rejected."""
    validating: bool = False
    """True while its input file is being read, and so its items are not counted yet."""
    ending: EndReason | None = None
    """Why it ended before its last result. `status` is `cancelled` for an expired batch too."""
    openai_id: str | None = None
    anthropic_id: str | None = None
    hold: Hold | None = None
    """Why it is not moving."""
    warning: str | None = None
    """Set if it is not expected to meet its deadline."""
    priority: int = 0
    not_before: float | None = None
    deadline: float | None = None
    cost: float | None = None
    """In dollars; null if its model had no prices."""
    retry_of: str | None = None
    retried_as: str | None = None
    """The batch that retries this one's unanswered items."""


class BatchChange(BatchSummary, kw_only=True):
    message: str
    """What the call did, which may be nothing."""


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
    expired: bool = False
    """It failed because its batch's deadline passed."""


def summaries(store: Store, batches: Sequence[Batch]) -> list[BatchSummary]:
    names, outlooks = store.accounts.names(), store.outlook.of(batches)
    retries = store.inspection.retries(batches)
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
            seconds_left=outlooks[batch.id].seconds_left,
            problem=msgspec.json.decode(batch.errors, type=LineErrors).data[0].sentence if batch.errors else None,
            validating=batch.status is BatchStatus.VALIDATING,
            ending=batch.ending,
            openai_id=openai_id(_OPENAI_PREFIXES[batch.api], batch.id) if batch.api in _OPENAI_PREFIXES else None,
            anthropic_id=openai_id(message_batches.ID_PREFIX, batch.id) if batch.api == message_batches.API else None,
            hold=outlooks[batch.id].hold,
            warning=outlooks[batch.id].warning,
            priority=batch.priority,
            not_before=batch.not_before,
            deadline=batch.deadline,
            cost=batch.cost,
            retry_of=batch.retry_of,
            retried_as=retries.get(batch.id),
        )
        for batch in batches
    ]


@router.get("", openapi_extra=admin_spec(list[BatchSummary]))
def search_batches(
    request: Request, q: Text = "", status: Filter | None = None, model: Text = "", after: Text = "", limit: Limit = 50
) -> Response:
    """Newest first. `q` starts a key's id or a batch's in any form, or is in an account's or a model's name."""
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
    """One line for each result so far, in the order of the submit. An open batch's file is named as partial."""
    caller, store = Caller.of(request), store_of(request)
    batch = await caller.query(store.inspection.get, request_id)

    def lines() -> Pieces:
        written = False
        for piece in responses_in_order(store, batch, b"\n"):
            written |= isinstance(piece, bytes)
            yield escape_line_breaks(piece) if isinstance(piece, bytes) else piece
        yield b"\n" * written

    name = f"{batch.id}-partial" if batch.ended_at is None else batch.id
    headers = {"content-disposition": f'attachment; filename="{name}.jsonl"'}
    return await chunked_response(caller, lines(), "application/jsonl", headers)


@router.patch("/{request_id}", openapi_extra=admin_spec(BatchSummary, PriorityPatch))
async def change_any_batch(request_id: str, request: Request) -> Response:
    """Changes the priority of a batch that has not ended."""
    store, patch = store_of(request), await read_body(request, PriorityPatch)
    before = await asyncio.to_thread(store.inspection.get, request_id)
    after = await asyncio.to_thread(store.batches.set_priority, before.account, request_id, patch.priority)
    action = describe_change(f"the batch {request_id}", {"priority": before.priority}, {"priority": after.priority})
    return await audited_response(request, action, (await asyncio.to_thread(summaries, store, [after]))[0])


@router.post("/{request_id}/cancel", openapi_extra=admin_spec(BatchChange))
async def cancel_any_batch(request_id: str, request: Request) -> Response:
    """A batch that has already ended stays as it is."""
    store = store_of(request)

    def cancel() -> BatchChange:
        before = store.inspection.get(request_id)
        after = store.batches.cancel(before.account, request_id)
        if before.ended_at is None and after.ending is EndReason.CANCELLED:
            unfinished = count_of(after.cancelled, "unfinished item")
            return _change(store, after, f"Cancelled the batch {request_id}, with {unfinished}.")
        return _change(store, after, f"Did not cancel the batch {request_id}: it had already {_past_state(after)}.")

    change = await asyncio.to_thread(cancel)
    return await audited_response(request, change.message, change)


@router.post("/{request_id}/retry", openapi_extra=admin_spec(BatchChange))
async def retry_failed_items(request_id: str, request: Request) -> Response:
    """Queues the unanswered items of an ended batch as a new one, for the same key and webhook.

    A batch is retried once: a later call answers with the same new batch, which can be retried in its turn.
    """
    gateway = Caller.of(request).gateway

    def retry(_: Pause) -> BatchChange:
        retried = gateway.store.inspection.retry(request_id, gateway.settings.min_free_mb * MB)
        return _change(gateway.store, retried.batch, _describe_retry(request_id, retried))

    change = await Caller.of(request).in_thread(Pool.SUBMIT, retry, time.monotonic())
    return await audited_response(request, change.message, change)


@router.delete("/{request_id}", openapi_extra=admin_spec(None))
async def delete_any_batch(request_id: str, request: Request) -> Response:
    store = store_of(request)
    await asyncio.to_thread(lambda: store.batches.delete(store.inspection.get(request_id).account, request_id))
    return await audited_response(request, f"Deleted the batch {request_id}", None)


def _change(store: Store, batch: Batch, message: str) -> BatchChange:
    return BatchChange(**msgspec.structs.asdict(summaries(store, [batch])[0]), message=message)


def _past_state(ended: Batch) -> str:
    """How a batch ended, worded to follow "has" or "had"."""
    early = {EndReason.CANCELLED: "been cancelled", EndReason.EXPIRED: "expired", EndReason.INVALID: "been refused"}
    return early[ended.ending] if ended.ending else state_of(ended)


def _describe_retry(original: str, retry: Retry) -> str:
    new = retry.batch
    if retry.is_new:
        queued = f"Queued {count_of(new.total, 'item')} of the batch {original} as the batch {new.id}."
        return f"{queued} {describe_invalid(retry.invalid)}" if retry.invalid else queued
    earlier = f"Queued nothing: the batch {original} was already retried as the batch {new.id}"
    if new.ended_at is None:
        return f"{earlier}, which has not ended."
    advice = " Retry that one to run what is left." if new.failed or new.cancelled else ""
    return f"{earlier}, which has {_past_state(new)}.{advice}"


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
        summary.expired = outcome.kind is Kind.EXPIRED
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
