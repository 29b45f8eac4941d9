"""Keeps a batch from the claims that must not take it: all while it is held, and those of workers that are too old.

A claim finds ranges by their `account`. The ranges of a held batch are filed under the account's id with `/held` after
it, where no worker looks. Those of a batch that needs request version 2 or later have `/VERSION` after it, where no
older worker looks. A trigger on `ranges` adds the suffix and copies the batch's `order_key`, because processes of an
older release also insert ranges, when they return a dead worker's items.
"""

from collections.abc import Collection

import sqlalchemy as sa

from slackwater.store.bulk import InIds, pack_ids
from slackwater.store.codec import REQUEST_VERSION
from slackwater.store.queue.leases import lock_batches
from slackwater.store.tables import batches, models, ranges

_TAKE_OUT = ranges.delete().where(InIds(ranges.c.batch)).returning(*(each for each in ranges.c if each.name != "id"))


def suffixes() -> tuple[str, ...]:
    """What follows the account's id in the ranges that this release can run."""
    return ("", *(f"/{version}" for version in range(2, REQUEST_VERSION + 1)))


def refile(connection: sa.Connection, model: str, batch_ids: Collection[int], **columns: object) -> None:
    """Change columns that decide where a model's batches are filed, and file their ranges again.

    The ranges get new ids, which is what wakes the workers that poll.
    """
    # A claim holds this lock from when it reads ranges until it has advanced them.
    connection.execute(sa.select(models.c.name).where(models.c.name == model).with_for_update(key_share=True))
    owners = {batch.id: batch.account for batch in lock_batches(connection, batch_ids)}
    connection.execute(batches.update().where(InIds(batches.c.id)).values(columns), pack_ids(owners))
    if rows := connection.execute(_TAKE_OUT, pack_ids(owners)).all():
        in_order = sorted(rows, key=lambda row: (row.batch, row.start))
        connection.execute(ranges.insert(), [row._asdict() | {"account": owners[row.batch]} for row in in_order])


def leave_for_newer_workers(connection: sa.Connection, model: str, batch_ids: Collection[int]) -> None:
    """Mark batches in which this release met a format that it does not know."""
    version = batches.c.request_version
    newer = sa.case((version > REQUEST_VERSION, version), else_=REQUEST_VERSION + 1)
    refile(connection, model, batch_ids, request_version=newer)
