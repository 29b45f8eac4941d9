"""Finds the items that kill their workers.

A worker that has gone silent may be dead, asleep, frozen or cut off, and only its return tells which. So each lease
that it held is recorded as lost, and the records are erased if it comes back. A loss never fails an item by itself:
a live worker decides that, when it is about to run the item again.
"""

from collections import Counter
from collections.abc import Collection

import sqlalchemy as sa

from slackwater.core.errors import Failure, Kind
from slackwater.store.codec import encode_outcome
from slackwater.store.database import upsert
from slackwater.store.queue.completion import finish
from slackwater.store.queue.leases import HAS_WORKER, end_leases, lock_batches
from slackwater.store.queue.release import release
from slackwater.store.tables import IS_LEASED, IS_LIVE, batches, items, lost_leases, workers
from slackwater.store.types import Lease

FAILED_AFTER_LOSSES_ALONE = 3

_POISON = Failure(Kind.ENGINE_DIED, "The worker died each time it ran this request, even alone, so it was given up.")

DEAD_LEASES = sa.select(items.c.batch, items.c.position, items.c.token, items.c.alone_token, items.c.worker).where(
    IS_LEASED,
    items.c.worker.not_in(sa.select(workers.c.id).where(IS_LIVE)),
)
DELETE_OBSOLETE = lost_leases.delete().where(
    ~sa.exists().where(batches.c.id == lost_leases.c.batch, batches.c.ended_at.is_(None))
)


def release_lost(connection: sa.Connection, leases: Collection[Lease]) -> tuple[int, set[str]]:
    """Give back those of `leases` whose workers are still silent. Returns how many, and the models that have work."""
    return _record_and_release(connection, leases, DEAD_LEASES)


def release_after_rank_loss(connection: sa.Connection, leases: Collection[Lease]) -> set[str]:
    """A replica lost one of its ranks, which is far more often a host's fault than an item's.

    So it counts as a worker's loss does. It is recorded under another name, since the worker itself is still alive.
    """
    ranks = (items.c.worker + "/ranks").label("worker")
    leased = sa.select(items.c.batch, items.c.position, items.c.token, items.c.alone_token, ranks).where(IS_LEASED)
    return _record_and_release(connection, leases, leased)[1]


def _record_and_release(
    connection: sa.Connection, leases: Collection[Lease], candidates: sa.Executable
) -> tuple[int, set[str]]:
    lock_batches(connection, {lease.batch for lease in leases})
    dead = {Lease(row.batch, row.position, row.token): row for row in connection.execute(candidates)}
    lost = {lease: dead[lease] for lease in leases if lease in dead}
    if records := [
        {"batch": row.batch, "position": row.position, "worker": row.worker, "alone": row.alone_token == row.token}
        for row in lost.values()
    ]:
        connection.execute(upsert(connection, lost_leases).on_conflict_do_nothing(), records)
    return len(lost), release(connection, lost, crashed=False)


def count_losses(connection: sa.Connection, leases: Collection[Lease]) -> Counter[Lease]:
    """How many workers went silent with each of these items, and have not come back."""
    retried = {(lease.batch, lease.position): lease for lease in leases if lease.token > 1}
    if not retried:
        return Counter()
    item = (lost_leases.c.batch, lost_leases.c.position)
    rows = connection.execute(sa.select(*item).where(item[0].in_({batch for batch, _ in retried})))
    return Counter(retried[batch, position] for batch, position in rows if (batch, position) in retried)


def start_alone(connection: sa.Connection, lease: Lease) -> bool:
    """Record that the item is about to run alone, or fail it if that has cost too many workers. True if it may run."""
    lock_batches(connection, [lease.batch])
    losses = sa.select(sa.func.count()).where(
        lost_leases.c.batch == lease.batch,
        lost_leases.c.position == lease.position,
        lost_leases.c.alone,
        lost_leases.c.worker.not_in(sa.select(workers.c.id).where(IS_LIVE)),
    )
    if connection.execute(losses).scalar_one() >= FAILED_AFTER_LOSSES_ALONE:
        for batch, (item,) in end_leases(connection, [lease]):
            finish(connection, batch, {item.number: encode_outcome(_POISON)})
        return False
    is_current = (items.c.batch == lease.batch, items.c.position == lease.position, items.c.token == lease.token)
    # A ready item's row must stay unchanged, because a claim may be leasing it.
    mark = items.update().where(*is_current, HAS_WORKER).values(alone_token=lease.token)
    return connection.scalar(mark.returning(items.c.worker)) is not None
