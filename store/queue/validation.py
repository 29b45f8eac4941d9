"""A batch that is acknowledged before its input file has been read.

The file is the durable copy. Reading it gives the same rows every time, and a row that is already there is skipped, so
any process can take over from one that died, and two at once do no harm.
"""

from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sa

from slackwater.core.errors import Failure
from slackwater.core.schedule import UNSCHEDULED, Schedule
from slackwater.store import tables
from slackwater.store.accounts.keys import require_token_budget
from slackwater.store.database import Database, Now, advisory_lock, insert_columns
from slackwater.store.files import add_result_files, find_upload
from slackwater.store.queue.batches import end_early, find_batch, to_batch
from slackwater.store.queue.doorbell import Doorbell
from slackwater.store.queue.ingest import (
    Chunk,
    check_queue_cap,
    chunks_of,
    earlier_batch,
    idempotency_columns,
    new_header,
    publish,
)
from slackwater.store.queue.prefixes import PrefixOrder
from slackwater.store.queue.retention import delete_contents
from slackwater.store.tables import IS_OPEN, batches, payloads
from slackwater.store.types import Batch, BatchStatus, EndReason, Idempotency, Key, NewItem, OpenAIOrigin

SILENT_S = 30.0
_IS_VALIDATING = IS_OPEN & (batches.c.state == BatchStatus.VALIDATING.value)


class BatchModel(NamedTuple):
    model: str
    requested_model: str
    task: str


class _NoLongerValidating(Exception):
    """The batch was cancelled, has expired, or was validated by another process."""


class Validation:
    def __init__(self, database: Database, doorbell: Doorbell) -> None:
        self._database = database
        self._doorbell = doorbell

    def open(
        self,
        key: Key,
        file_id: str,
        origin: OpenAIOrigin,
        keep_s: float | None,
        idempotency: Idempotency | None,
        schedule: Schedule = UNSCHEDULED,
    ) -> Batch:
        """`keep_s` is for the result files. With no such input file the batch is still made, and will fail."""
        with self._database.write() as connection:
            if idempotency:
                advisory_lock(connection, f"idempotency {key.account}")
                if earlier := earlier_batch(connection, key, idempotency):
                    return earlier
            require_token_budget(key)
            create = batches.insert().values(
                **new_header(key, origin, schedule),
                **idempotency_columns(idempotency),
                model="",
                requested_model="",
                task="",
                state=BatchStatus.VALIDATING.value,
                input_file=find_upload(connection, key.account, file_id),
                created_at=Now(),
                validated_at=Now(),
            )
            row = connection.execute(create.returning(batches)).one()
            add_result_files(connection, row, keep_s)
            return to_batch(row)

    def take_over_stalled(self) -> list[Batch]:
        """Claim the batches whose validation has made no progress for `SILENT_S`."""
        stalled = _IS_VALIDATING & (batches.c.validated_at <= Now() - SILENT_S)
        with self._database.read() as connection:
            if not connection.scalar(sa.select(sa.exists().where(stalled))):
                return []
        with self._database.write() as connection:
            taken = batches.update().where(stalled).values(validated_at=Now()).returning(batches)
            return [to_batch(row) for row in connection.execute(taken)]

    def input_of(self, batch: Batch) -> int | None:
        """The row id of the batch's input file, even if its owner has since deleted the file."""
        with self._database.read() as connection:
            file: int | None = connection.scalar(sa.select(batches.c.input_file).where(batches.c.public_id == batch.id))
        return file

    def fill(
        self, batch: Batch, key: Key, items: Iterable[NewItem], batch_model: BatchModel, reserve_bytes: int
    ) -> None:
        """Store the items and queue the batch. `items` may raise."""
        order, shared_items = PrefixOrder(), False
        try:
            for chunk in chunks_of(items, order):
                self._database.require_free(reserve_bytes)
                with self._database.write() as connection:
                    check_queue_cap(connection, key, len(order))
                    found_some = _add_missing(connection, _touch(connection, batch, batch_model), chunk)
                shared_items |= found_some and chunk.table is not payloads
                self._database.yield_write_lock()
            with self._database.write() as connection:
                check_queue_cap(connection, key, len(order))
                row_id = _touch(connection, batch, batch_model)
                if shared_items and _drop_if_mixed(connection, row_id, len(order)):
                    return
                publish(connection, row_id, len(order), chunk, {})
        except _NoLongerValidating:
            return
        self._doorbell.ring(batch_model.model)

    def reject(self, batch: Batch, errors: bytes, failure: Failure) -> None:
        with self._database.write() as connection:
            rejected = batches.update().where(batches.c.public_id == batch.id, _IS_VALIDATING).values(errors=errors)
            if connection.execute(rejected).rowcount:
                end_early(connection, find_batch(connection, None, batch.id), EndReason.INVALID, failure)

    def drop_unpublished(self, batch: Batch) -> None:
        """Delete the rows that were written for the batch, if it has ended without being queued."""
        unpublished = (batches.c.public_id == batch.id, batches.c.ended_at.is_not(None), batches.c.total == 0)
        with self._database.read() as connection:
            row_id = connection.scalar(sa.select(batches.c.id).where(*unpublished))
        while row_id is not None:
            with self._database.write() as connection:
                if delete_contents(connection, row_id):
                    return
            self._database.yield_write_lock()


def _touch(connection: sa.Connection, batch: Batch, batch_model: BatchModel) -> int:
    """Record that validation is making progress, which also locks the batch's row. Returns the row's id."""
    touch = batches.update().where(batches.c.public_id == batch.id, _IS_VALIDATING)
    touch = touch.values(model=batch_model.model, requested_model=batch_model.requested_model, task=batch_model.task)
    row_id = connection.scalar(touch.values(validated_at=Now()).returning(batches.c.id))
    if row_id is None:
        raise _NoLongerValidating
    return int(row_id)


def _add_missing(connection: sa.Connection, batch: int, chunk: Chunk) -> bool:
    """Insert the chunk's rows that are not stored yet. True if some of them already were."""
    # With the rows and not at the end, because a gateway of an older release may take over and publish them.
    older = batches.update().where(batches.c.id == batch, batches.c.request_version < chunk.request_version)
    connection.execute(older, {"request_version": chunk.request_version})
    counter = "number" if chunk.table is payloads else "position"
    last = connection.scalar(sa.select(sa.func.max(chunk.table.c[counter])).where(chunk.table.c.batch == batch))
    skipped = 0 if last is None else max(last + 1 - chunk.columns[counter][0], 0)
    columns = {name: values[skipped:] for name, values in chunk.columns.items()}
    if count := len(columns[counter]):
        insert_columns(connection, chunk.table, {"batch": [batch] * count, **columns})
    return skipped > 0


def _drop_if_mixed(connection: sa.Connection, batch: int, total: int) -> bool:
    """Drop the item rows if two gateways wrote them in different orders. The next to take over writes them anew."""
    own = tables.items.c.batch == batch
    if mixed := connection.scalar(sa.select(sa.func.count(tables.items.c.number.distinct())).where(own)) != total:
        connection.execute(tables.items.delete().where(own))
    return bool(mixed)
