"""A stored batch and its results, as routes of every dialect show them."""

from collections.abc import Callable, Iterable, Iterator

import msgspec

from slackwater.app.http_io import CHUNK_BYTES, Pieces, Room
from slackwater.app.json_pieces import json_pieces
from slackwater.protocol.openai.completion_objects import ResponseMeta
from slackwater.protocol.workers_ai.batches import BatchState, Progress, item_response
from slackwater.store import Store
from slackwater.store.queue.batches import UnreadPage
from slackwater.store.types import Batch, BatchStatus, EndReason, Key, Result

_COPIES = 4
"""A page is held as its rows, as objects, and in part as text."""
_ROW_BYTES = 500


def room_for(page: UnreadPage) -> Room:
    return Room(_COPIES * page.size + _ROW_BYTES * page.rows + min(CHUNK_BYTES, _COPIES * page.size))


def rendered(pages: Iterable[UnreadPage], render: Callable[[Result], Iterable[bytes]]) -> Pieces:
    """Ask for room before each page is read. Nothing of the page before is held by then."""
    for page in pages:
        yield room_for(page)
        yield from (piece for result in page.read() for piece in render(result))


def response_writer(batch: Batch, separator: bytes) -> Callable[[Result], Iterator[bytes]]:
    """Writes results as Workers AI's responses, with `separator` between them."""
    meta, before = response_meta_of(batch), b""

    def write(result: Result) -> Iterator[bytes]:
        nonlocal before
        yield before
        before = separator
        yield from json_pieces(
            result.outcome,
            lambda outcome: msgspec.json.encode(item_response(meta, result.index, result.external_reference, outcome)),
        )

    return write


def responses_in_order(store: Store, batch: Batch, separator: bytes) -> Pieces:
    return rendered(store.batches.pages_in_order(batch.account, batch.id), response_writer(batch, separator))


def response_meta_of(batch: Batch) -> ResponseMeta:
    return ResponseMeta(batch.id, int(batch.created_at), batch.requested_model)


def progress_of(batch: Batch) -> Progress:
    return Progress(batch.total, batch.succeeded, batch.failed, batch.cancelled, batch.pending)


def budget_warning(key: Key) -> str | None:
    """What a submit's answer says if the batch will wait for its account's budget."""
    waits = "This account has spent its monthly budget, so the batch waits for next month or for a higher budget."
    return waits if key.monthly_budget_spent else None


def state_of(batch: Batch) -> BatchState:
    if batch.status is not BatchStatus.ENDED:
        return "running" if batch.status is BatchStatus.RUNNING else "queued"
    if batch.ending in (EndReason.CANCELLED, EndReason.EXPIRED):
        return "cancelled"
    return "succeeded" if batch.succeeded else "failed"
