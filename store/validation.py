"""A batch that is acknowledged before its input file has been read.

The file is the durable copy. Reading it gives the same rows every time, and a row that is already there is skipped, so
any process can take over from one that died, and two at once do no harm.
"""

from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sa

from slackwater.core.errors import Failure
from slackwater.store import tables
from slackwater.store.batches import end_early, find_batch, to_batch
from slackwater.store.database import Database, Now, insert_columns, serialize
from slackwater.store.doorbell import Doorbell
from slackwater.store.files import add_result_files, find_upload
from slackwater.store.ingest import Chunk, check_cap, chunks_of, earlier_batch, idempotency_columns, new_header, publish
from slackwater.store.keys import require_budget
from slackwater.store.prefixes import PrefixOrder
from slackwater.store.retention import delete_contents
from slackwater.store.tables import IS_OPEN, batches, payloads
from slackwater.store.types import Batch, BatchStatus, Ending, Idempotency, Key, NewItem, Origin

SILENT_S = 30.0
_IS_VALIDATING = IS_OPEN & (batches.c.state == BatchStatus.VALIDATING.value)


class Target(NamedTuple):
    model: str
    requested_model: str
    task: str


class _Overtaken(Exception):
    """It was cancelled, has expired, or was validated by another process."""


class Validation:
    def __init__(self, database: Database, doorbell: Doorbell) -> None:
        self._database = database
        self._doorbell = doorbell

    def open(
        self, key: Key, file_id: str, origin: Origin, keep_s: float | None, idempotency: Idempotency | None
    ) -> Batch:
        """`keep_s` is for the result files. With no such input file the batch is still made, and will fail."""
        with self._database.write() as connection:
            if idempotency:
                serialize(connection, f"idempotency {key.account}")
                if earlier := earlier_batch(connection, key, idempotency):
                    return earlier
            require_budget(key)
            create = batches.insert().values(
                **new_header(key, origin),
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

    def take_over_silent(self) -> list[Batch]:
        silent = _IS_VALIDATING & (batches.c.validated_at <= Now() - SILENT_S)
        with self._database.read() as connection:
            if not connection.scalar(sa.select(sa.exists().where(silent))):
                return []
        with self._database.write() as connection:
            taken = batches.update().where(silent).values(validated_at=Now()).returning(batches)
            return [to_batch(row) for row in connection.execute(taken)]

    def input_of(self, batch: Batch) -> int | None:
        """Even if its owner has deleted it since."""
        with self._database.read() as connection:
            file: int | None = connection.scalar(sa.select(batches.c.input_file).where(batches.c.public_id == batch.id))
        return file

    def fill(self, batch: Batch, key: Key, items: Iterable[NewItem], target: Target, reserve_bytes: int) -> None:
        """Store the items and queue the batch. `items` may raise."""
        order, shared_items = PrefixOrder(), False
        try:
            for chunk in chunks_of(items, order):
                self._database.require_free(reserve_bytes)
                with self._database.write() as connection:
                    check_cap(connection, key, len(order))
                    found_some = _add_missing(connection, _touch(connection, batch, target), chunk)
                shared_items |= found_some and chunk.table is not payloads
                self._database.let_others_write()
            with self._database.write() as connection:
                check_cap(connection, key, len(order))
                row_id = _touch(connection, batch, target)
                if shared_items and _drop_if_spliced(connection, row_id, len(order)):
                    return
                publish(connection, row_id, len(order), {})
        except _Overtaken:
            return
        self._doorbell.ring(target.model)

    def reject(self, batch: Batch, errors: bytes, failure: Failure) -> None:
        with self._database.write() as connection:
            rejected = batches.update().where(batches.c.public_id == batch.id, _IS_VALIDATING).values(errors=errors)
            if connection.execute(rejected).rowcount:
                end_early(connection, find_batch(connection, None, batch.id), Ending.INVALID, failure)

    def drop_unpublished(self, batch: Batch) -> None:
        """The rows that were written for it, if it has ended without being queued."""
        unpublished = (batches.c.public_id == batch.id, batches.c.ended_at.is_not(None), batches.c.total == 0)
        with self._database.read() as connection:
            row_id = connection.scalar(sa.select(batches.c.id).where(*unpublished))
        while row_id is not None:
            with self._database.write() as connection:
                if delete_contents(connection, row_id):
                    return
            self._database.let_others_write()


def _touch(connection: sa.Connection, batch: Batch, target: Target) -> int:
    """This also locks it."""
    touch = batches.update().where(batches.c.public_id == batch.id, _IS_VALIDATING)
    touch = touch.values(model=target.model, requested_model=target.requested_model, task=target.task)
    row_id = connection.scalar(touch.values(validated_at=Now()).returning(batches.c.id))
    if row_id is None:
        raise _Overtaken
    return int(row_id)


def _add_missing(connection: sa.Connection, batch: int, chunk: Chunk) -> bool:
    """Whether some were there already."""
    counter = "number" if chunk.table is payloads else "position"
    last = connection.scalar(sa.select(sa.func.max(chunk.table.c[counter])).where(chunk.table.c.batch == batch))
    skipped = 0 if last is None else max(last + 1 - chunk.columns[counter][0], 0)
    columns = {name: values[skipped:] for name, values in chunk.columns.items()}
    if count := len(columns[counter]):
        insert_columns(connection, chunk.table, {"batch": [batch] * count, **columns})
    return skipped > 0


def _drop_if_spliced(connection: sa.Connection, batch: int, total: int) -> bool:
    """Gateways with other settings may order the items otherwise. The next to take over then writes them all."""
    own = tables.items.c.batch == batch
    if spliced := connection.scalar(sa.select(sa.func.count(tables.items.c.number.distinct())).where(own)) != total:
        connection.execute(tables.items.delete().where(own))
    return bool(spliced)
