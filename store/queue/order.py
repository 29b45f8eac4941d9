"""A batch's *order key*, which places it among its account's batches. The lowest runs first.

It is the batch's priority with the sign turned or, while the batch is near its deadline, `NEAR_DEADLINE` plus that
deadline. So batches that are near their deadlines go ahead of every priority, the earliest first.
"""

from collections.abc import Mapping

import sqlalchemy as sa

from slackwater.store.bulk import InIds, pack_ids, update_columns
from slackwater.store.tables import batches, ranges

NEAR_DEADLINE = -(1 << 40)
ALWAYS_NEAR_S = 60.0
"""A batch with no more time left than this is near its deadline, however little work it has."""

_COPY_TO_RANGES = (
    ranges.update()
    .where(InIds(ranges.c.batch))
    .values(order_key=sa.select(batches.c.order_key).where(batches.c.id == ranges.c.batch).scalar_subquery())
)


def order_key(priority: int, near_deadline: float | None = None) -> int:
    return -priority if near_deadline is None else NEAR_DEADLINE + int(near_deadline)


def is_near_deadline(key: int) -> bool:
    return key < NEAR_DEADLINE // 2


def set_order_keys(connection: sa.Connection, keys: Mapping[int, int]) -> None:
    """`keys` are by batch. The caller must hold the locks on those batches' rows."""
    update_columns(connection, batches, list(keys), {"order_key": list(keys.values())})
    connection.execute(_COPY_TO_RANGES, pack_ids(keys))
