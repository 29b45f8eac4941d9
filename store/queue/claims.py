"""Leases ready items to a worker.

A claim locks the ranges that it takes from, and not their batches, so it does not wait while results are stored. A
cancel deletes a batch's ranges before it reads its leases, so either it sees a claim's items or the claim takes none.
"""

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
_BATCHES = sa.select(batches.c.id, batches.c.state, batches.c.public_id, batches.c.account).where(InIds(batches.c.id))
_LOCK_UNSTARTED = lock_query(batches.c.id).where(batches.c.state == BatchStatus.QUEUED.value)
# Moves that change ranges lock them in no fixed order, so a claim that waited for one could deadlock.
_LOCK_RANGES = sa.select(ranges.c.id).where(InIds(ranges.c.id)).with_for_update(key_share=True, skip_locked=True)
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


def lease_items(
    connection: sa.Connection, worker: Worker, limit: int
) -> list[tuple[LeasedItem, sa.Row[Any], bytes]] | None:
    """Each leased item with its batch and its payload, in the order in which they should start.

    None if every batch that it chose was being cancelled or reordered, so the caller should claim again.
    """
    # This locks the model's row, so its claims run one at a time.
    last_turn, virtual_time = connection.execute(_TAKE_TURNS, {"model": worker.model, "turns": limit}).one()
    allocation = fairness.allocate(connection, worker.model, limit, last_turn - limit, virtual_time)
    chosen = {item.range.id: item.range.batch for item in allocation.items}
    owners = {row.id: row for row in connection.execute(_BATCHES, pack_ids(set(chosen.values()))).all()}
    if unstarted := {batch.id for batch in owners.values() if batch.state == BatchStatus.QUEUED}:
        unstarted = set(connection.scalars(_LOCK_UNSTARTED, pack_ids(unstarted)))
    locked = set(connection.scalars(_LOCK_RANGES, pack_ids(chosen)).all())
    if chosen and not locked:
        return None
    allocation.items = [item for item in allocation.items if item.range.id in locked]
    if starting := unstarted & {chosen[range_id] for range_id in locked}:
        connection.execute(_START_BATCHES, pack_ids(starting))
    keys = [(item.range.batch, item.position) for item in allocation.items]
    rows = connection.execute(_LEASE, pack_keys(keys) | {"holder": worker.id}).all()
    leased = {
        (batch, position): (LeasedItem(Lease(batch, position, token), number, crashes), owners[batch], body)
        for batch, position, token, number, crashes, body in rows
    }
    fairness.advance(connection, worker.model, allocation, last_turn - limit)
    return [leased[key] for key in keys]
