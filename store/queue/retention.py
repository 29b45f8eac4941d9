"""Deletes batches: each is hidden at once, and its rows are then purged in chunks, so no lock is held for long."""

import sqlalchemy as sa

from slackwater.store.database import Database, Now
from slackwater.store.tables import ABANDONED, STAGING, batches, deliveries, events, files, items, payloads, results

CHUNK_ROWS = 1000
STAGING_SILENT_S = 600.0
"""A submit that has written nothing for this long has died."""
_RECHECK_WEBHOOKS_S = 60.0

# In the order of deletion, prompts first. Each column numbers a batch's rows, and the highest are deleted first.
_CONTENTS = (payloads.c.number, results.c.sequence, items.c.position)
_PURGE_IS_DUE = (batches.c.state == ABANDONED) & (batches.c.staged_at <= Now())


def abandon(connection: sa.Connection, *which: sa.ColumnElement[bool]) -> int:
    """Hide batches, which must have ended or never been published, and free their idempotency keys."""
    hide = batches.update().values(
        state=ABANDONED, staged_at=Now(), idempotency_key=None, body_digest=None, details=None, errors=None
    )
    return connection.execute(hide.where(*which)).rowcount


class Retention:
    """While nothing is due, these calls write nothing."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def expire(self, keep_s: float | None, silent_s: float = STAGING_SILENT_S) -> int:
        """Abandon a chunk of stalled submits and, unless `keep_s` is None, of batches that ended over that long ago."""
        conditions = [(batches.c.state == STAGING) & (batches.c.staged_at <= Now() - silent_s)]
        if keep_s is not None:
            conditions.append((batches.c.state != ABANDONED) & (batches.c.ended_at <= Now() - keep_s))
        expired = 0
        for condition in conditions:
            some = sa.select(batches.c.id).where(condition).limit(CHUNK_ROWS)
            with self._database.read() as connection:
                if connection.scalar(some) is None:
                    continue
            with self._database.write() as connection:
                chosen = connection.scalars(some.with_for_update(key_share=True, skip_locked=True)).all()
                expired += abandon(connection, batches.c.id.in_(chosen))
        return expired

    def purge(self) -> bool:
        """Delete one chunk of an abandoned batch. False when there was nothing to delete."""
        due = sa.select(batches.c.id).where(_PURGE_IS_DUE).order_by(batches.c.staged_at).limit(1)
        with self._database.read() as connection:
            if connection.scalar(due) is None:
                return False
        with self._database.write() as connection:
            batch = connection.scalar(due.with_for_update(skip_locked=True))
            if batch is not None and delete_contents(connection, batch):
                _delete_when_announced(connection, batch)
        self._database.yield_write_lock()
        return batch is not None


def delete_contents(connection: sa.Connection, batch: int) -> bool:
    """Delete a chunk of the batch's payloads, results and items. True once none are left."""
    for column in _CONTENTS:
        table = column.table
        last = connection.scalar(sa.select(sa.func.max(column)).where(table.c.batch == batch))
        if last is not None:
            connection.execute(table.delete().where(table.c.batch == batch, column > last - CHUNK_ROWS))
            if last >= CHUNK_ROWS:
                return False
    return True


def _delete_when_announced(connection: sa.Connection, batch: int) -> None:
    """Delete the batch's own row, which holds no prompt, unless one of its webhooks is still being retried."""
    of_batch = deliveries.c.event.in_(sa.select(events.c.id).where(events.c.batch == batch))
    if connection.scalar(sa.select(sa.exists().where(of_batch, deliveries.c.due_at.is_not(None)))):
        connection.execute(batches.update().where(batches.c.id == batch).values(staged_at=Now() + _RECHECK_WEBHOOKS_S))
        return
    connection.execute(deliveries.delete().where(of_batch))
    connection.execute(events.delete().where(events.c.batch == batch))
    connection.execute(files.delete().where(files.c.batch == batch))
    connection.execute(batches.delete().where(batches.c.id == batch))
