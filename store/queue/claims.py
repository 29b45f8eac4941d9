"""Leases ready items to a worker."""

from typing import Any

import sqlalchemy as sa

from slackwater.store.bulk import InIds, InKeys, pack_ids, pack_keys
from slackwater.store.database import Now
from slackwater.store.queue import fairness
from slackwater.store.queue.leases import ITEM_COLUMNS, LeasedItem, lock_query
from slackwater.store.tables import IS_LIVE, batches, items, models, ranges, workers
from slackwater.store.types import BatchStatus, Lease, Worker

_MAY_HAVE_WORK = sa.select(
    sa.exists().where(ranges.c.model == sa.bindparam("model"))
    & sa.exists().where(workers.c.id == sa.bindparam("worker"), IS_LIVE)
)
_TAKE_TURNS = (
    models.update()
    .where(models.c.name == sa.bindparam("model"))
    .values(turn=models.c.turn + sa.bindparam("turns"))
    .returning(models.c.turn, models.c.virtual_time)
)
_LOCK_BATCHES = lock_query(batches.c.id, batches.c.state, batches.c.ended_at, batches.c.public_id, batches.c.account)
_START_BATCHES = batches.update().where(InIds(batches.c.id)).values(state=BatchStatus.RUNNING.value, started_at=Now())
# As text, because in SQLite's RETURNING SQLAlchemy leaves out table names, and would compare each column with itself.
_PAYLOAD = "(SELECT body FROM payloads WHERE payloads.batch = items.batch AND payloads.number = items.number)"
_LEASE = (
    items.update()
    .where(InKeys(items.c.batch, items.c.position))
    .values(worker=sa.bindparam("holder"), token=items.c.token + 1, claimed_at=Now())
    .returning(*ITEM_COLUMNS, sa.literal_column(_PAYLOAD, sa.LargeBinary))
)


def can_claim(connection: sa.Connection, worker: Worker) -> bool:
    return bool(
        connection.scalar(_MAY_HAVE_WORK, {"model": worker.model, "worker": worker.id})
        and fairness.waiting_accounts(connection, worker.model)
    )


def lease_items(connection: sa.Connection, worker: Worker, limit: int) -> list[tuple[LeasedItem, sa.Row[Any], bytes]]:
    """Each leased item with its batch and its payload, in the order in which they should start."""
    # This locks the model's row, so its claims run one at a time, and only a cancel can change what is allocated.
    last_turn, virtual_time = connection.execute(_TAKE_TURNS, {"model": worker.model, "turns": limit}).one()
    allocation = fairness.allocate(connection, worker.model, limit, last_turn - limit, virtual_time)
    ids = pack_ids({item.range.batch for item in allocation.items})
    still_open = {row.id: row for row in connection.execute(_LOCK_BATCHES, ids).all() if row.ended_at is None}
    allocation.items = [item for item in allocation.items if item.range.batch in still_open]
    if fresh := [batch.id for batch in still_open.values() if batch.state == BatchStatus.QUEUED]:
        connection.execute(_START_BATCHES, pack_ids(fresh))
    keys = [(item.range.batch, item.position) for item in allocation.items]
    rows = connection.execute(_LEASE, pack_keys(keys) | {"holder": worker.id}).all()
    leased = {
        (batch, position): (LeasedItem(Lease(batch, position, token), number, crashes), still_open[batch], body)
        for batch, position, token, number, crashes, body in rows
    }
    fairness.advance(connection, worker.model, allocation, last_turn - limit)
    return [leased[key] for key in keys]
