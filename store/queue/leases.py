"""The row locks and the fencing check that every move of an item starts with.

Each move locks its batches' rows in id order before it touches their items, ranges or results. So two moves cannot
deadlock, and what one reads about a batch's items stays true until it commits.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from slackwater.store.database import InIntegers
from slackwater.store.tables import batches, items
from slackwater.store.types import Lease

_LOCK_BATCHES = (
    sa.select(batches)
    .where(batches.c.id.in_(sa.bindparam("ids", expanding=True)))
    .order_by(batches.c.id)
    .with_for_update(key_share=True)
)
IN_SPAN = (items.c.batch == sa.bindparam("of_batch")) & items.c.position.between(
    sa.bindparam("first"), sa.bindparam("last")
)
ITEM_COLUMNS = (items.c.position, items.c.number, items.c.crashes)
_RELEASE = (
    items.update()
    .where(IN_SPAN, InIntegers(items.c.position, sa.bindparam("positions", type_=sa.Text)))
    .values(worker=None, crashes=items.c.crashes + sa.bindparam("crashed"))
    .returning(*ITEM_COLUMNS)
)
# The fencing check. COALESCE stands for IS NOT NULL, which would draw the query planner away from the primary key.
_END_LEASES = _RELEASE.where(items.c.token == sa.bindparam("of_token"), sa.func.coalesce(items.c.worker, "") != "")


class LeasedItem(NamedTuple):
    lease: Lease
    number: int
    crashes: int


def lock_batches(connection: sa.Connection, batch_ids: Iterable[int]) -> list[sa.Row[Any]]:
    return list(connection.execute(_LOCK_BATCHES, {"ids": list(batch_ids)}))


def end_leases(
    connection: sa.Connection, leases: Collection[Lease], *, crashed: bool = False
) -> list[tuple[sa.Row[Any], list[LeasedItem]]]:
    """End the leases whose fencing tokens are current. Returns their items, grouped under their locked batches."""
    named: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for lease in leases:
        named[lease.batch][lease.token].append(lease.position)
    ended = []
    for batch in lock_batches(connection, named):
        current = []
        for token, positions in named[batch.id].items():
            which = {"of_batch": batch.id, "of_token": token, "positions": ",".join(map(str, positions))}
            span = {"first": min(positions), "last": max(positions)}
            rows = connection.execute(_END_LEASES, {**which, **span, "crashed": int(crashed)}).all()
            current += [LeasedItem(Lease(batch.id, at, token), number, crashes) for at, number, crashes in rows]
        if current:
            ended.append((batch, current))
    return ended
