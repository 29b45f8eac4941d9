"""A batch as its owner sees it: status, results, cancel, delete. Another account's batch is simply not found."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.results import Usage
from slackwater.store.codec import decode_outcome, decode_text
from slackwater.store.database import Database, Now
from slackwater.store.queue.endings import announce_end
from slackwater.store.queue.fairness import URGENT
from slackwater.store.queue.retention import abandon
from slackwater.store.tables import IS_LEASED, IS_OPEN, PENDING, batches, items, payloads, ranges, results
from slackwater.store.types import Batch, BatchStatus, EndReason, Result, ResultPage

# The one result of each item that a cancel or the deadline left unfinished. It is implied by the batch's row, not
# written once per item, so a cancel is one short transaction however large the batch.
CANCELLED = Failure(Kind.CANCELLED, "The batch was cancelled before this request finished.")
EXPIRED = Failure(Kind.EXPIRED, "The batch's window closed before this request finished.")
_CANCEL = Failure(Kind.CANCELLED, "The batch was cancelled.")

_PAGE_ROWS = 500
_SAME_ITEM = (results.c.batch == payloads.c.batch) & (results.c.number == payloads.c.number)
_RESULT = (payloads.c.number, payloads.c.external_reference, results.c.body, results.c.failed)


class Batches:
    """Calls that take a batch's id raise `RequestError` with `Kind.NOT_FOUND` if the account has no such batch."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, account: str, batch_id: str) -> Batch:
        with self._database.read() as connection:
            return to_batch(find_batch(connection, account, batch_id))

    def find_by_api(self, api: str, account: str, batch_id: str) -> Batch | None:
        with self._database.read() as connection:
            row = connection.execute(visible_batches(account).where(batches.c.public_id == batch_id)).first()
        return to_batch(row) if row and row.api == api else None

    def list(
        self,
        account: str,
        *,
        limit: int = 20,
        after: str | None = None,
        model: str | None = None,
        api: str | None = None,
    ) -> Sequence[Batch]:
        """Newest first. `after` is the id of the last batch on the page before."""
        query = visible_batches(account).order_by(batches.c.id.desc()).limit(limit)
        if model is not None:
            query = query.where(batches.c.model == model)
        if api is not None:
            query = query.where(batches.c.api == api)
        with self._database.read() as connection:
            if after is not None:
                query = query.where(batches.c.id < find_batch(connection, account, after).id)
            return [to_batch(row) for row in connection.execute(query)]

    def results(self, account: str, batch_id: str, *, after: int = 0, limit: int = 100) -> ResultPage:
        """Results in the order in which they finished, so a cursor never passes one that finishes later."""
        with self._database.read() as connection:
            batch = find_batch(connection, account, batch_id)
            # Cursors up to `total` are stored results' sequence numbers; above it they count through cancelled items.
            after = min(max(after, 0), 2 * batch.total)
            stored = (
                sa.select(*_RESULT, results.c.sequence)
                .join_from(results, payloads, _SAME_ITEM)
                .where(results.c.batch == batch.id, results.c.sequence.between(after + 1, after + limit + 1))
                .order_by(results.c.sequence)
            )
            rows = [*connection.execute(stored)]
            if batch.cancelled and len(rows) <= limit:
                left = (
                    sa.select(*_RESULT, (payloads.c.number + batch.total + 1).label("sequence"))
                    .outerjoin_from(payloads, results, _SAME_ITEM & (results.c.number >= after - batch.total))
                    .where(payloads.c.batch == batch.id, payloads.c.number >= after - batch.total)
                    .where(results.c.number.is_(None))
                    .order_by(payloads.c.number)
                    .limit(limit + 1 - len(rows))
                )
                rows += connection.execute(left)
        page = rows[:limit]
        done = batch.state == BatchStatus.ENDED and len(rows) <= limit
        return ResultPage(tuple(_to_result(row, batch) for row in page), page[-1].sequence if page else after, done)

    def cursor_past(self, account: str, batch_id: str, count: int, *, failures: bool) -> int:
        """The cursor for `results` that follows the first `count` stored failures, or else successes."""
        with self._database.read() as connection:
            own = results.c.batch == find_batch(connection, account, batch_id).id
            query = sa.select(results.c.sequence).where(own, results.c.failed.is_not(None) == failures)
            return connection.scalar(query.order_by(results.c.sequence).offset(count - 1).limit(1)) or 0

    def results_in_order(self, account: str, batch_id: str) -> Iterator[Result]:
        """Every result so far, by index. It reads a page at a time and holds no connection in between."""
        with self._database.read() as connection:
            batch = find_batch(connection, account, batch_id)
        for start in range(0, batch.total, _PAGE_ROWS):
            query = items_between(batch.id, start, start + _PAGE_ROWS - 1, *_RESULT)
            with self._database.read() as connection:
                rows = connection.execute(query).all()
                find_batch(connection, account, batch_id)  # Had it been deleted meanwhile, the page could have holes.
            yield from (_to_result(row, batch) for row in rows if row.body is not None or batch.cancelled)

    def cancel(self, account: str, batch_id: str) -> Batch:
        """End the batch now, keeping the results that it has. One that has already ended stays as it is."""
        with self._database.write() as connection:
            return to_batch(end_early(connection, find_batch(connection, account, batch_id, lock=True)))

    def delete(self, account: str, batch_id: str) -> None:
        """Cancel the batch and hide it. The tasks then purge its prompts and results."""
        with self._database.write() as connection:
            batch = end_early(connection, find_batch(connection, account, batch_id, lock=True))
            abandon(connection, batches.c.id == batch.id)

    def enforce_deadlines(self) -> None:
        """End overdue batches. One with under half of its window left moves to the front of its account's queue."""
        near = IS_OPEN & (batches.c.deadline + batches.c.created_at <= 2 * Now())
        not_yet_urgent = sa.exists().where(ranges.c.batch == batches.c.id, ranges.c.turn >= 0)
        past = batches.c.deadline <= Now()
        with self._database.read() as connection:
            due = connection.execute(
                sa.select(batches.c.id, past).where(near, past | not_yet_urgent).limit(_PAGE_ROWS)
            ).all()
        for batch_id, expired in due:
            with self._database.write() as connection:
                locked = sa.select(batches).where(batches.c.id == batch_id, IS_OPEN).with_for_update(key_share=True)
                if (batch := connection.execute(locked).first()) and expired:
                    end_early(connection, batch, EndReason.EXPIRED, Failure(Kind.EXPIRED, "The batch's window closed."))
                elif batch:
                    connection.execute(
                        ranges.update().where(ranges.c.batch == batch_id), {"turn": URGENT + int(batch.deadline)}
                    )


def unfinished_failure(batch: sa.Row[Any]) -> Failure:
    return EXPIRED if batch.ending == EndReason.EXPIRED else CANCELLED


def end_early(
    connection: sa.Connection, batch: sa.Row[Any], ending: EndReason = EndReason.CANCELLED, failure: Failure = _CANCEL
) -> sa.Row[Any]:
    """End a batch whose items have not all finished. The caller must hold the lock on its row."""
    if batch.state == BatchStatus.ENDED:
        return batch
    connection.execute(ranges.delete().where(ranges.c.batch == batch.id))
    # `+ 0` keeps the query planner off the primary key, by which it would read every item of the batch.
    connection.execute(items.update().where(IS_LEASED, items.c.batch + 0 == batch.id).values(worker=None))
    batch = connection.execute(
        batches.update()
        .where(batches.c.id == batch.id)
        .values(state=BatchStatus.ENDED.value, ended_at=Now(), cancelled=PENDING, ending=ending.value)
        .returning(batches)
    ).one()
    announce_end(connection, batch, failure)
    return batch


def items_between(batch: int, first: int, last: int, *columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
    """Payloads by number, with their results if they have any. PostgreSQL would not bound the results by itself."""
    return (
        sa.select(*columns)
        .outerjoin_from(payloads, results, _SAME_ITEM & results.c.number.between(first, last))
        .where(payloads.c.batch == batch, payloads.c.number.between(first, last))
        .order_by(payloads.c.number)
    )


def to_batch(row: sa.Row[Any]) -> Batch:
    return Batch(
        id=row.public_id,
        key_id=row.key_id,
        account=row.account,
        model=row.model,
        requested_model=row.requested_model,
        status=BatchStatus(row.state),
        total=row.total,
        succeeded=row.succeeded,
        failed=row.failed,
        cancelled=row.cancelled,
        usage=Usage(row.prompt_tokens, row.cached_tokens, row.completion_tokens),
        created_at=row.created_at,
        started_at=row.started_at,
        ended_at=row.ended_at,
        api=row.api,
        details=row.details,
        deadline=row.deadline,
        ending=EndReason(row.ending) if row.ending else EndReason.CANCELLED if row.cancelled else None,
        errors=row.errors,
        validated_at=row.validated_at,
    )


def _to_result(row: Any, batch: sa.Row[Any]) -> Result:
    reference = None if row.external_reference is None else decode_text(row.external_reference)
    if row.body is None:
        return Result(row.number, reference, unfinished_failure(batch), succeeded=False)
    return Result(row.number, reference, decode_outcome(row.body), succeeded=not row.failed)


def visible_batches(account: str | None) -> sa.Select[Any]:
    """The batches that an account can see. An account of None is the operator, who sees them all."""
    query = sa.select(batches).where(batches.c.staged_at.is_(None))
    return query if account is None else query.where(batches.c.account == account)


def find_batch(connection: sa.Connection, account: str | None, batch_id: str, *, lock: bool = False) -> sa.Row[Any]:
    # The id comes from a client, and the drivers refuse some strings.
    if re.fullmatch(r"[0-9a-f-]{36}", batch_id):
        query = visible_batches(account).where(batches.c.public_id == batch_id)
        if row := connection.execute(query.with_for_update(key_share=True) if lock else query).first():
            return row
    raise RequestError(Kind.NOT_FOUND, "Request not found in queue.", "request_id")
