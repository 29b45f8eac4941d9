"""A stored batch and its results, as routes of every dialect show them."""

import time
from collections.abc import AsyncIterator, Iterator

import msgspec
from anyio import to_thread

from slackwater.app.gateway import Gateway
from slackwater.protocol.answers import Stamp
from slackwater.protocol.batches import (
    BatchState,
    ItemResponse,
    Progress,
    item_response,
)
from slackwater.store.types import Batch, BatchStatus, Ending, Result

_PIECE_BYTES = 256 << 10
_BULK_ITEMS = 1000


def encoded_results(gateway: Gateway, batch: Batch, separator: bytes) -> AsyncIterator[bytes]:
    results = gateway.store.batches.results_in_order(batch.account, batch.id)
    lines = (
        separator * bool(count) + msgspec.json.encode(response_of(batch, each)) for count, each in enumerate(results)
    )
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


def response_of(batch: Batch, result: Result) -> ItemResponse:
    return item_response(stamp_of(batch), result.index, result.external_reference, result.outcome)


def stamp_of(batch: Batch) -> Stamp:
    return Stamp(batch.id, int(batch.created_at), batch.requested_model)


def progress_of(batch: Batch) -> Progress:
    return Progress(batch.total, batch.succeeded, batch.failed, batch.cancelled, batch.pending)


def state_of(batch: Batch) -> BatchState:
    if batch.status is not BatchStatus.ENDED:
        return "running" if batch.status is BatchStatus.RUNNING else "queued"
    if batch.ending in (Ending.CANCELLED, Ending.EXPIRED):
        return "cancelled"
    return "succeeded" if batch.succeeded else "failed"
