"""The row locks and the fencing check that every move of an item starts with.

Each move locks its batches' rows in id order before it touches their items, ranges or results, and after those its
accounts' counters and then their usage. So two moves cannot deadlock, and what one reads about a batch's leased items
stays true until it commits. Only a claim may add to them meanwhile: see store/queue/claims.py.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from slackwater.core.results import Usage
from slackwater.store.bulk import InIds, InKeys, pack_ids, pack_keys
from slackwater.store.database import Now
from slackwater.store.queue import work
from slackwater.store.tables import batches, items, models
from slackwater.store.types import Lease


def lock_query(*columns: sa.ColumnElement[Any]) -> sa.Select[Any]:
    """Locks the batches that `pack_ids` names."""
    listed = InIds(batches.c.id)
    return sa.select(*columns).where(listed).order_by(batches.c.id).with_for_update(key_share=True)


ITEM_COLUMNS = (items.c.batch, items.c.position, items.c.token, items.c.number, items.c.crashes)
_OWNER = ("id", "public_id", "account", "key_id", "model")
_COUNTS = ("total", "succeeded", "failed", "prompt_tokens", "cached_tokens", "completion_tokens", "nanodollars")
_FOR_EVENTS = ("requested_model", "api", "ending", "webhook_url", "webhook_secret", "trusted")
_LOCK_BATCHES = lock_query(
    *(batches.c[name] for name in (*_OWNER, *_COUNTS, *_FOR_EVENTS)),
    sa.select(models.c.prices).where(models.c.name == batches.c.model).scalar_subquery().label("prices"),
    Now().label("now"),
)
# COALESCE stands for IS NOT NULL, which would draw the query planner away from the primary key.
HAS_WORKER = sa.func.coalesce(items.c.worker, "") != ""
# The fencing check.
_END_LEASES = (
    items.update()
    .where(InKeys(items.c.batch, items.c.position, items.c.token))
    .where(HAS_WORKER)
    .values(worker=None, crashes=items.c.crashes + sa.bindparam("crashed"))
    .returning(*ITEM_COLUMNS, items.c.estimate, items.c.sequences, work.HELD_S)
)


class LeasedItem(NamedTuple):
    lease: Lease
    number: int
    crashes: int


def lock_batches(connection: sa.Connection, batch_ids: Iterable[int]) -> list[sa.Row[Any]]:
    return list(connection.execute(_LOCK_BATCHES, pack_ids(batch_ids)).all())


def end_leases(
    connection: sa.Connection,
    leases: Collection[Lease],
    *,
    crashed: bool = False,
    usage: Mapping[Lease, Usage] | None = None,
) -> list[tuple[sa.Row[Any], list[LeasedItem]]]:
    """End the leases whose fencing tokens are current, and charge their accounts, by `usage` where it is known.

    Returns their items, grouped under their locked batches.
    """
    locked = lock_batches(connection, {lease.batch for lease in leases})
    owners = {batch.id: (batch.model, batch.account) for batch in locked}
    rows = connection.execute(_END_LEASES, pack_keys(leases) | {"crashed": int(crashed)}).all()
    ended: dict[int, list[LeasedItem]] = defaultdict(list)
    charges: dict[tuple[str, str], list[work.EndedLease]] = defaultdict(list)
    for batch, position, token, number, crashes, estimate, sequences, held_s in rows:
        lease = Lease(batch, position, token)
        ended[batch].append(LeasedItem(lease, number, crashes))
        charges[owners[batch]].append((estimate, sequences, held_s, usage.get(lease) if usage else None))
    work.settle(connection, charges)
    return [(batch, sorted(ended[batch.id])) for batch in locked if batch.id in ended]
