"""Returns leased items to the queue, and fails those that keep crashing their engine."""

from collections.abc import Collection, Iterable

import sqlalchemy as sa

from slackwater.core.errors import Failure, Kind
from slackwater.store.codec import encode_outcome
from slackwater.store.queue.completion import finish
from slackwater.store.queue.leases import end_leases
from slackwater.store.tables import ranges
from slackwater.store.types import Lease

ALONE_AFTER_CRASHES = 2
"""Deaths of its engine and losses of its worker both count toward running an item alone."""
FAILED_AFTER_CRASHES = 3

_POISON = Failure(Kind.ENGINE_DIED, "The engine died each time it ran this request, even alone, so it was given up.")


def release(connection: sa.Connection, leases: Collection[Lease], *, crashed: bool) -> set[str]:
    """Returns the models that have items ready again."""
    waiting: set[str] = set()
    for batch, ended in end_leases(connection, leases, crashed=crashed):
        if poison := [item.number for item in ended if item.crashes >= FAILED_AFTER_CRASHES]:
            finish(connection, batch, dict.fromkeys(poison, encode_outcome(_POISON)))
        if ready := [item.lease.position for item in ended if item.crashes < FAILED_AFTER_CRASHES]:
            columns = {"model": batch.model, "account": batch.account, "batch": batch.id, "turn": 0}
            connection.execute(ranges.insert(), [columns | run for run in _to_ranges(ready)])
            waiting.add(batch.model)
    return waiting


def _to_ranges(positions: Iterable[int]) -> list[dict[str, int]]:
    """The positions as the fewest ranges."""
    runs: list[dict[str, int]] = []
    for position in sorted(positions):
        if runs and runs[-1]["stop"] == position:
            runs[-1]["stop"] += 1
        else:
            runs.append({"start": position, "stop": position + 1})
    return runs
