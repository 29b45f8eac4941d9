"""Keeps a batch from the workers that are too old to run it.

A claim finds ranges by their `account`. The ranges of a batch that needs request version 2 or later are filed under the
account's id with `/VERSION` after it, where no older worker looks. A trigger on `ranges` adds that suffix, because
processes of an older release also insert ranges, when they return a dead worker's items.
"""

from collections.abc import Collection

import sqlalchemy as sa

from slackwater.store.codec import REQUEST_VERSION
from slackwater.store.queue.leases import lock_batches
from slackwater.store.tables import batches, ranges


def suffixes() -> tuple[str, ...]:
    """What follows the account's id in the ranges that this release can run."""
    return ("", *(f"/{version}" for version in range(2, REQUEST_VERSION + 1)))


def leave_for_newer_workers(connection: sa.Connection, batch_ids: Collection[int]) -> None:
    """Mark batches in which this release met a format that it does not know."""
    version = REQUEST_VERSION + 1
    for batch in lock_batches(connection, batch_ids):
        older = batches.update().where(batches.c.id == batch.id, batches.c.request_version < version)
        if connection.execute(older, {"request_version": version}).rowcount:
            refile = ranges.update().where(ranges.c.batch == batch.id)
            connection.execute(refile, {"account": f"{batch.account}/{version}"})
