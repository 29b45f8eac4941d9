"""Leases ready items to a worker."""

from typing import Any

import sqlalchemy as sa

from slackwater.store.database import Now
from slackwater.store.queue import fairness
from slackwater.store.queue.leases import IN_SPAN, ITEM_COLUMNS, LeasedItem, lock_batches
from slackwater.store.tables import IS_LIVE, batches, items, models, ranges, workers
from slackwater.store.types import BatchStatus, Lease, Worker

CAN_CLAIM = sa.select(
    sa.exists().where(ranges.c.model == sa.bindparam("model"))
    & sa.exists().where(workers.c.id == sa.bindparam("worker"), IS_LIVE)
)
# As text, because in SQLite's RETURNING SQLAlchemy leaves out table names, and would compare each column with itself.
_PAYLOAD = "(SELECT body FROM payloads WHERE payloads.batch = items.batch AND payloads.number = items.number)"
_LEASE = (
    items.update()
    .where(IN_SPAN)
    .values(worker=sa.bindparam("holder"), token=items.c.token + 1, claimed_at=Now())
    .returning(*ITEM_COLUMNS, items.c.token, sa.literal_column(_PAYLOAD, sa.LargeBinary))
)


def lease_items(connection: sa.Connection, worker: Worker, limit: int) -> list[tuple[LeasedItem, sa.Row[Any], bytes]]:
    # This locks the model's row, so its claims run one at a time, and only a cancel can change what is allocated.
    tick = models.update().where(models.c.name == worker.model).values(turn=models.c.turn + limit)
    turn = connection.execute(tick.returning(models.c.turn)).scalar_one() - limit
    allocations = fairness.allocate(connection, worker.model, limit, turn)
    locked = lock_batches(connection, {allocation.batch for allocation in allocations})
    still_open = {batch.id: batch for batch in locked if batch.ended_at is None}
    allocations = [allocation for allocation in allocations if allocation.batch in still_open]
    fairness.advance(connection, worker.model, allocations)
    if fresh := [batch.id for batch in locked if batch.state == BatchStatus.QUEUED]:
        connection.execute(
            batches.update().where(batches.c.id.in_(fresh)).values(state=BatchStatus.RUNNING.value, started_at=Now())
        )
    leased = []
    for allocation in allocations:
        span = {
            "of_batch": allocation.batch,
            "first": allocation.start,
            "last": allocation.next_start - 1,
            "holder": worker.id,
        }
        for position, number, crashes, token, body in sorted(map(tuple, connection.execute(_LEASE, span))):
            leased.append(
                (
                    LeasedItem(Lease(allocation.batch, position, token), number, crashes),
                    still_open[allocation.batch],
                    body,
                )
            )
    return leased
