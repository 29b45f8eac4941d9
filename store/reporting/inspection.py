"""Batches as an operator sees them: every account's, with each item's input."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.requests import Request
from slackwater.core.schedule import Schedule
from slackwater.store.accounts.keys import key_digest
from slackwater.store.codec import UnknownFormat, decode_outcome, decode_request, decode_text
from slackwater.store.database import Database
from slackwater.store.queue.batches import (
    bytes_in,
    find_batch,
    items_between,
    pages_of,
    to_batch,
    unfinished_failure,
    visible_batches,
)
from slackwater.store.queue.ingest import Ingest
from slackwater.store.tables import IS_LEASED, IS_OPEN, accounts, batches, items, payloads, results
from slackwater.store.types import Batch, BatchStatus, EndReason, Idempotency, Key, NewItem, Outcome, Webhook

Filter = Literal["open", "queued", "running", "succeeded", "failed", "cancelled", "expired", "with_failures"]

# As `to_batch` reads it: a cancelled batch may have no `ending` stored.
_ENDING = sa.func.coalesce(batches.c.ending, sa.case((batches.c.cancelled > 0, EndReason.CANCELLED.value), else_=""))
_ENDED_WHOLE = (batches.c.state == BatchStatus.ENDED.value) & _ENDING.in_(["", EndReason.INVALID.value])
_FILTERS: dict[Filter, sa.ColumnElement[bool]] = {
    "open": IS_OPEN,
    "queued": IS_OPEN & (batches.c.state != BatchStatus.RUNNING.value),
    "running": IS_OPEN & (batches.c.state == BatchStatus.RUNNING.value),
    "succeeded": _ENDED_WHOLE & (batches.c.succeeded > 0),
    "failed": _ENDED_WHOLE & (batches.c.succeeded == 0),
    "cancelled": _ENDING.in_([EndReason.CANCELLED.value]),
    "expired": _ENDING.in_([EndReason.EXPIRED.value]),
    "with_failures": batches.c.failed > 0,
}
_PAGE_ROWS = 200
_NAMED_ITEMS = 10
_ITEM = (payloads.c.number, payloads.c.external_reference, payloads.c.body, results.c.body)


@dataclass(frozen=True, slots=True)
class Item:
    index: int
    external_reference: str | None
    request: Request | Failure
    outcome: Outcome | None
    running: bool


@dataclass(frozen=True, slots=True)
class Retry:
    batch: Batch
    is_new: bool
    """False if an earlier call had already queued the items as `batch`."""
    invalid: list[int]
    """The indexes of the items that this call left out, because their requests are invalid."""


class Inspection:
    def __init__(self, database: Database, ingest: Ingest) -> None:
        self._database = database
        self._ingest = ingest

    def get(self, batch_id: str) -> Batch:
        with self._database.read() as connection:
            return to_batch(find_batch(connection, None, batch_id))

    def search(
        self, limit: int, *, text: str = "", status: Filter | None = None, model: str = "", after: str | None = None
    ) -> list[Batch]:
        """Newest first. `text` is the start of a batch's or a key's id, or part of an account's or a model's name.

        A batch's id may be given in OpenAI's form, `batch_…` or `resp_…`, or in Anthropic's, `msgbatch_…`.
        """
        query = visible_batches(None).order_by(batches.c.id.desc()).limit(limit)
        if status:
            query = query.where(_FILTERS[status])
        if model:
            query = query.where(batches.c.model == model)
        if text:
            named = sa.select(accounts.c.id).where(accounts.c.name.icontains(text, autoescape=True))
            digits = re.sub(r"^(batch|resp|msgbatch)_|-", "", text.lower()) or text
            query = query.where(
                sa.func.replace(batches.c.public_id, "-", "", type_=sa.Text).startswith(digits, autoescape=True)
                | batches.c.key_id.startswith(text.lower(), autoescape=True)
                | batches.c.account.in_(named)
                | batches.c.requested_model.icontains(text, autoescape=True)
                | batches.c.model.icontains(text, autoescape=True)
            )
        with self._database.read() as connection:
            if after is not None:
                query = query.where(batches.c.id < find_batch(connection, None, after).id)
            return [to_batch(row) for row in connection.execute(query)]

    def items(
        self, batch_id: str, start: int, limit: int, only: Literal["failed", "running"] | None = None
    ) -> Iterator[Item]:
        """The batch's items in the order in which they were submitted, from the index `start`, a page at a time."""
        with self._database.read() as connection:
            batch = find_batch(connection, None, batch_id)
            # `+ 0` keeps the query planner off the primary key, by which it would read every item of the batch.
            running = set(connection.scalars(sa.select(items.c.number).where(IS_LEASED, items.c.batch + 0 == batch.id)))
            spans = [(start, min(start + limit, batch.total) - 1)]
            if only == "running":
                spans = [(number, number) for number in sorted(running) if number >= start][:limit]
            elif only == "failed":
                failed = (results.c.failed == sa.true(), results.c.batch == batch.id, results.c.number >= start)
                numbers = sa.select(results.c.number).where(*failed).order_by(results.c.number).limit(limit)
                spans = [(number, number) for number in connection.scalars(numbers)]
            sized = (payloads.c.number, bytes_in(*_ITEM[1:]))
            pages = [
                page for span in spans for page in pages_of(connection.execute(items_between(batch.id, *span, *sized)))
            ]
        for page in pages:
            with self._database.read() as connection:
                rows: Any = connection.execute(items_between(batch.id, page[0].number, page[-1].number, *_ITEM)).all()
            for number, reference, request, result in rows:
                unfinished = unfinished_failure(batch) if batch.cancelled else None
                yield Item(
                    index=number,
                    external_reference=None if reference is None else decode_text(reference),
                    request=_shown_request(request),
                    outcome=unfinished if result is None else decode_outcome(result),
                    running=number in running,
                )

    def retries(self, of: Iterable[Batch]) -> dict[str, str]:
        """The id of the batch that retries each of these, if there is one."""
        ended = {key_digest(_retry_key(each.id).key): each for each in of if each.failed or each.cancelled}
        if not ended:
            return {}
        query = sa.select(batches.c.idempotency_key, batches.c.public_id).where(
            batches.c.account.in_({each.account for each in ended.values()}), batches.c.idempotency_key.in_(ended)
        )
        with self._database.read() as connection:
            return {ended[digest].id: retry for digest, retry in connection.execute(query)}

    def retry(self, batch_id: str, reserve_bytes: int) -> Retry:
        """Queue an ended batch's unanswered items as a new one. Asked again, it gives the same new batch."""
        with self._database.read() as connection:
            batch = find_batch(connection, None, batch_id)
        if batch.ended_at is None or not (batch.failed or batch.cancelled):
            message = "Only a batch that has ended with failed, cancelled or expired items can be retried."
            raise RequestError(Kind.CONFLICT, message)
        if earlier := self.retries([to_batch(batch)]).get(batch_id):
            return Retry(self.get(earlier), False, [])
        invalid: list[int] = []

        def unanswered() -> Iterator[NewItem]:
            start, before = 0, -1
            while start > before:
                before = start
                for item in self.items(batch_id, start, _PAGE_ROWS, None if batch.cancelled else "failed"):
                    if isinstance(item.outcome, Failure):
                        if isinstance(item.request, Failure):
                            invalid.append(item.index)
                        else:
                            yield NewItem(item.request, item.external_reference)
                    start = item.index + 1
            if len(invalid) == batch.failed + batch.cancelled:
                raise RequestError(Kind.CONFLICT, f"Nothing was queued. {describe_invalid(invalid)}")

        retried = self._ingest.submit(
            Key(batch.key_id, batch.account, admin=batch.trusted),
            batch.model,
            unanswered(),
            requested_model=batch.requested_model,
            idempotency=_retry_key(batch_id),
            webhook=Webhook(batch.webhook_url, batch.webhook_secret) if batch.webhook_url else None,
            reserve_bytes=reserve_bytes,
            task=batch.task,
            schedule=Schedule(batch.priority),
            retry_of=batch_id,
        )
        return Retry(retried, True, invalid)


def describe_invalid(indexes: list[int]) -> str:
    if len(indexes) == 1:
        return f"Item {indexes[0]} cannot be retried, because its request is invalid; submit a corrected one."
    named, more = ", ".join(map(str, indexes[:_NAMED_ITEMS])), len(indexes) - _NAMED_ITEMS
    which = f"{named} and {more:,} more" if more > 0 else named
    return f"Items {which} cannot be retried, because their requests are invalid; submit corrected ones."


def _retry_key(batch_id: str) -> Idempotency:
    return Idempotency(f"\0retry {batch_id}", b"")  # No header can hold a NUL.


def _shown_request(body: bytes) -> Request | Failure:
    try:
        return decode_request(body)
    except UnknownFormat as error:
        return Failure(Kind.INTERNAL, str(error))
