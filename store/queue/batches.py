"""A batch as its owner sees it: status, results, cancel, delete. Another account's batch is simply not found."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa

from slackwater.core.errors import Failure, Kind, RequestError
from slackwater.core.results import Usage
from slackwater.store.codec import decode_outcome, decode_text
from slackwater.store.database import Database, Now
from slackwater.store.queue.endings import announce_end
from slackwater.store.queue.leases import end_leases
from slackwater.store.queue.order import is_near_deadline, order_key, set_order_keys
from slackwater.store.queue.retention import abandon
from slackwater.store.tables import IS_LEASED, PENDING, batches, items, payloads, ranges, results
from slackwater.store.types import Batch, BatchStatus, EndReason, Lease, Result, ResultPage

# The one result of each item that a cancel or the deadline left unfinished. It is implied by the batch's row, not
# written once per item, so a cancel is one short transaction however large the batch.
CANCELLED = Failure(Kind.CANCELLED, "The batch was cancelled before this request finished.")
EXPIRED = Failure(Kind.EXPIRED, "The batch's window closed before this request finished.")
_CANCEL = Failure(Kind.CANCELLED, "The batch was cancelled.")

PAGE_BYTES = 512 << 10
"""What one query reads of payloads or results, unless a single row is larger."""
_PAGE_ROWS = 500
_Rows = Sequence[sa.Row[Any]]
_SAME_ITEM = (results.c.batch == payloads.c.batch) & (results.c.number == payloads.c.number)
_RESULT = (payloads.c.number, payloads.c.external_reference, results.c.body, results.c.failed)
# A background response keeps a copy of its request there, which can be megabytes. Only `find_by_api` reads that.
_DETAILS = sa.case((batches.c.api == "response", sa.null()), else_=batches.c.details).label("details")
_VISIBLE = sa.select(*(each for each in batches.c if each is not batches.c.details), _DETAILS).where(
    batches.c.staged_at.is_(None)
)


def bytes_in(*columns: sa.ColumnElement[Any]) -> sa.Label[int]:
    """Both databases know a value's length without reading it."""
    return sum((sa.func.coalesce(sa.func.length(column), 0) for column in columns), sa.literal(0)).label("size")


_RESULT_BYTES = bytes_in(payloads.c.external_reference, results.c.body)


@dataclass(frozen=True, slots=True)
class UnreadPage:
    """Results that have been measured, so that the reader can make room before it calls `read`."""

    size: int
    rows: int
    cursor: int
    """Where the next page starts."""
    done: bool
    """The batch has ended and no result lies past this page."""
    read: Callable[[], tuple[Result, ...]]


class Batches:
    """Calls that take a batch's id raise `RequestError` with `Kind.NOT_FOUND` if the account has no such batch."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, account: str, batch_id: str) -> Batch:
        with self._database.read() as connection:
            return to_batch(find_batch(connection, account, batch_id))

    def find_by_api(self, api: str, account: str, batch_id: str) -> Batch | None:
        with self._database.read() as connection:
            query = visible_batches(account).where(batches.c.public_id == batch_id).with_only_columns(*batches.c)
            row = connection.execute(query).first()
        return to_batch(row) if row and row.api == api else None

    def list(
        self,
        account: str,
        *,
        limit: int = 20,
        after: str | None = None,
        before: str | None = None,
        model: str | None = None,
        api: str | None = None,
    ) -> Sequence[Batch]:
        """Newest first. `after` is the id of the last batch on the page before.

        With `before`, the id of the first batch on the next page, the page is the batches just ahead of that one.
        """
        query = visible_batches(account).order_by(batches.c.id if before else batches.c.id.desc()).limit(limit)
        if model is not None:
            query = query.where(batches.c.model == model)
        if api is not None:
            query = query.where(batches.c.api == api)
        with self._database.read() as connection:
            if after is not None:
                query = query.where(batches.c.id < find_batch(connection, account, after).id)
            if before:
                query = query.where(batches.c.id > find_batch(connection, account, before).id)
            found = [to_batch(row) for row in connection.execute(query)]
        return found[::-1] if before else found

    def page_after(self, account: str, batch_id: str, after: int, limit: int = _PAGE_ROWS) -> UnreadPage:
        """Results in the order in which they finished, so a cursor never passes one that finishes later.

        The page ends at `limit` results or at `PAGE_BYTES`, whichever comes first.
        """
        with self._database.read() as connection:
            batch = find_batch(connection, account, batch_id)
            after, limit = min(max(after, 0), 2 * batch.total), min(limit, _PAGE_ROWS)
            sizes = _finished_after(batch, after, limit + 1, [_RESULT_BYTES], connection)
        page = next(pages_of(sizes[:limit]), [])
        done = batch.state == BatchStatus.ENDED and len(page) == len(sizes)
        read = partial(self._read, batch, partial(_finished_after, batch, after, len(page), _RESULT))
        return UnreadPage(sum(row.size for row in page), len(page), page[-1].sequence if page else after, done, read)

    def results(self, account: str, batch_id: str, *, after: int = 0, limit: int = 100) -> ResultPage:
        page = self.page_after(account, batch_id, after, limit)
        return ResultPage(page.read(), page.cursor, page.done)

    def cursor_past(self, account: str, batch_id: str, count: int, *, failures: bool) -> int:
        """The cursor for `results` that follows the first `count` stored failures, or else successes."""
        with self._database.read() as connection:
            own = results.c.batch == find_batch(connection, account, batch_id).id
            query = sa.select(results.c.sequence).where(own, results.c.failed.is_not(None) == failures)
            return connection.scalar(query.order_by(results.c.sequence).offset(count - 1).limit(1)) or 0

    def pages_in_order(self, account: str, batch_id: str) -> Iterator[UnreadPage]:
        """Every result so far, by index. No connection is held between pages."""
        with self._database.read() as connection:
            batch = find_batch(connection, account, batch_id)
        for start in range(0, batch.total, _PAGE_ROWS):
            query = items_between(batch.id, start, start + _PAGE_ROWS - 1, payloads.c.number, _RESULT_BYTES)
            for page in pages_of(self._rows(batch, partial(_all_rows, query))):
                rows = items_between(batch.id, page[0].number, page[-1].number, *_RESULT)
                cursor, read = page[-1].number + 1, partial(self._read, batch, partial(_all_rows, rows))
                done = batch.state == BatchStatus.ENDED and cursor == batch.total
                yield UnreadPage(sum(row.size for row in page), len(page), cursor, done, read)

    def results_in_order(self, account: str, batch_id: str) -> Iterator[Result]:
        for page in self.pages_in_order(account, batch_id):
            yield from page.read()

    def _rows(self, batch: sa.Row[Any], select: Callable[[sa.Connection], _Rows]) -> _Rows:
        with self._database.read() as connection:
            rows = select(connection)
            # Had the batch been deleted meanwhile, the rows could have holes.
            find_batch(connection, batch.account, batch.public_id)
        return rows

    def _read(self, batch: sa.Row[Any], select: Callable[[sa.Connection], _Rows]) -> tuple[Result, ...]:
        return tuple(
            _to_result(row, batch) for row in self._rows(batch, select) if row.body is not None or batch.cancelled
        )

    def cancel(self, account: str, batch_id: str) -> Batch:
        """End the batch now, keeping the results that it has. One that has already ended stays as it is."""
        with self._database.write() as connection:
            return to_batch(end_early(connection, find_batch(connection, account, batch_id, lock=True)))

    def delete(self, account: str, batch_id: str) -> None:
        """Cancel the batch and hide it. The tasks then purge its prompts and results."""
        with self._database.write() as connection:
            batch = end_early(connection, find_batch(connection, account, batch_id, lock=True))
            abandon(connection, batches.c.id == batch.id)

    def set_priority(self, account: str, batch_id: str, priority: int) -> Batch:
        """Items that are running go on. A batch that is near its deadline stays ahead for as long as it is."""
        with self._database.write() as connection:
            batch = find_batch(connection, account, batch_id, lock=True)
            if batch.ended_at is not None:
                raise RequestError(Kind.CONFLICT, "The batch has ended, so its priority cannot be changed.", "priority")
            connection.execute(batches.update().where(batches.c.id == batch.id), {"priority": priority})
            if not is_near_deadline(batch.order_key):
                set_order_keys(connection, {batch.id: order_key(priority)})
            return to_batch(find_batch(connection, account, batch_id))


def pages_of(sizes: Iterable[sa.Row[Any]]) -> Iterator[list[sa.Row[Any]]]:
    """Group rows that have a `size` into pages of at most `PAGE_BYTES`, or of one larger row."""
    page: list[sa.Row[Any]] = []
    size = 0
    for row in sizes:
        if page and size + row.size > PAGE_BYTES:
            yield page
            page, size = [], 0
        page.append(row)
        size += row.size
    if page:
        yield page


def _all_rows(query: sa.Select[Any], connection: sa.Connection) -> _Rows:
    return connection.execute(query).all()


def _finished_after(
    batch: sa.Row[Any], after: int, limit: int, columns: Sequence[sa.ColumnElement[Any]], connection: sa.Connection
) -> _Rows:
    """Cursors up to `total` are stored results' sequence numbers; above it they count through cancelled items."""
    stored = (
        sa.select(*columns, results.c.sequence)
        .join_from(results, payloads, _SAME_ITEM)
        .where(results.c.batch == batch.id, results.c.sequence.between(after + 1, after + limit))
        .order_by(results.c.sequence)
    )
    rows = [*connection.execute(stored)]
    if batch.cancelled and len(rows) < limit:
        left = (
            sa.select(*columns, (payloads.c.number + batch.total + 1).label("sequence"))
            .outerjoin_from(payloads, results, _SAME_ITEM & (results.c.number >= after - batch.total))
            .where(payloads.c.batch == batch.id, payloads.c.number >= after - batch.total)
            .where(results.c.number.is_(None))
            .order_by(payloads.c.number)
            .limit(limit - len(rows))
        )
        rows += connection.execute(left)
    return rows


def unfinished_failure(batch: sa.Row[Any]) -> Failure:
    return EXPIRED if batch.ending == EndReason.EXPIRED else CANCELLED


def end_early(
    connection: sa.Connection, batch: sa.Row[Any], ending: EndReason = EndReason.CANCELLED, failure: Failure = _CANCEL
) -> sa.Row[Any]:
    """End a batch whose items have not all finished. The caller must hold the lock on its row."""
    if batch.state == BatchStatus.ENDED:
        return batch
    # First, because it waits for any claim that is leasing from these ranges.
    connection.execute(ranges.delete().where(ranges.c.batch == batch.id))
    # `+ 0` keeps the query planner off the primary key, by which it would read every item of the batch.
    leased = sa.select(items.c.batch, items.c.position, items.c.token).where(IS_LEASED, items.c.batch + 0 == batch.id)
    if leases := [Lease(*row) for row in connection.execute(leased)]:
        end_leases(connection, leases)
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
        priority=row.priority,
        not_before=row.not_before,
        cost=None if row.nanodollars is None else row.nanodollars / 1e9,
        retry_of=row.retry_of,
    )


def _to_result(row: Any, batch: sa.Row[Any]) -> Result:
    reference = None if row.external_reference is None else decode_text(row.external_reference)
    if row.body is None:
        return Result(row.number, reference, unfinished_failure(batch), succeeded=False)
    return Result(row.number, reference, decode_outcome(row.body), succeeded=not row.failed)


def visible_batches(account: str | None) -> sa.Select[Any]:
    """The batches that an account can see. An account of None is the operator, who sees them all."""
    return _VISIBLE if account is None else _VISIBLE.where(batches.c.account == account)


def find_batch(connection: sa.Connection, account: str | None, batch_id: str, *, lock: bool = False) -> sa.Row[Any]:
    # The id comes from a client, and the drivers refuse some strings.
    if re.fullmatch(r"[0-9a-f-]{36}", batch_id):
        query = visible_batches(account).where(batches.c.public_id == batch_id)
        if row := connection.execute(query.with_for_update(key_share=True) if lock else query).first():
            return row
    raise RequestError(Kind.NOT_FOUND, "Request not found in queue.", "request_id")
