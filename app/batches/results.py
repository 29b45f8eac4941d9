"""A stored batch and its results, as routes of every dialect show them."""

import time
from collections.abc import AsyncIterator, Iterator

import msgspec
from anyio import to_thread

from slackwater.app.gateway import Gateway
from slackwater.protocol.openai.completion_objects import ResponseMeta
from slackwater.protocol.workers_ai.batches import BatchState, ItemResponse, Progress, item_response
from slackwater.store.types import Batch, BatchStatus, EndReason, Result

_CHUNK_BYTES = 256 << 10
_BULK_ITEMS = 1000


def encoded_results(gateway: Gateway, batch: Batch, separator: bytes) -> AsyncIterator[bytes]:
    results = gateway.store.batches.results_in_order(batch.account, batch.id)
    lines = (
        separator * bool(count) + msgspec.json.encode(response_of(batch, each)) for count, each in enumerate(results)
    )
    return in_chunks(gateway, batch, lines)


async def in_chunks(gateway: Gateway, batch: Batch, lines: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Join `lines` into chunks in a thread, so that memory does not grow with the batch and sync requests go on."""

    def next_chunk() -> bytes:
        pause = gateway.pacer.start(time.monotonic())
        chunk = bytearray()
        for line in lines:
            chunk += line
            pause()
            if len(chunk) >= _CHUNK_BYTES:
                break
        return bytes(chunk)

    limiter = gateway.bulk_threads if batch.total > _BULK_ITEMS else None
    while chunk := await to_thread.run_sync(next_chunk, limiter=limiter):
        yield chunk


def response_of(batch: Batch, result: Result) -> ItemResponse:
    return item_response(response_meta_of(batch), result.index, result.external_reference, result.outcome)


def response_meta_of(batch: Batch) -> ResponseMeta:
    return ResponseMeta(batch.id, int(batch.created_at), batch.requested_model)


def progress_of(batch: Batch) -> Progress:
    return Progress(batch.total, batch.succeeded, batch.failed, batch.cancelled, batch.pending)


def state_of(batch: Batch) -> BatchState:
    if batch.status is not BatchStatus.ENDED:
        return "running" if batch.status is BatchStatus.RUNNING else "queued"
    if batch.ending in (EndReason.CANCELLED, EndReason.EXPIRED):
        return "cancelled"
    return "succeeded" if batch.succeeded else "failed"
