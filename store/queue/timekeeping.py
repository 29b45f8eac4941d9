"""What happens to open batches as time passes and budgets are spent. While nothing is due, it writes nothing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, TypeVar

import sqlalchemy as sa

from slackwater.core.errors import Failure, Kind
from slackwater.store.accounts.budgets import MONTHLY_BUDGET_SPENT, TOKEN_BUDGET_SPENT
from slackwater.store.bulk import InIds, pack_ids
from slackwater.store.database import Database, Now
from slackwater.store.queue.batches import end_early
from slackwater.store.queue.doorbell import Doorbell
from slackwater.store.queue.filing import refile
from slackwater.store.queue.forecast import OPEN_BATCHES, Forecaster
from slackwater.store.queue.leases import lock_query
from slackwater.store.queue.order import NEAR_DEADLINE, is_near_deadline, order_key, set_order_keys
from slackwater.store.tables import IS_OPEN, accounts, api_keys, batches, ranges
from slackwater.store.types import EndReason

T = TypeVar("T")

_CHUNK = 500
"""How many batches one transaction changes."""
_MAX_DEADLINES = 20_000
"""How many of an account's deadlines on one model are planned for, from the earliest."""
_EXPIRED = Failure(Kind.EXPIRED, "The batch's window closed.")

_MUST_WAIT = (
    (sa.func.coalesce(batches.c.not_before, 0) > Now())
    | batches.c.key_id.in_(sa.select(api_keys.c.id).where(TOKEN_BUDGET_SPENT))
    | batches.c.account.in_(sa.select(accounts.c.id).where(MONTHLY_BUDGET_SPENT))
)
_MISFILED = sa.select(batches.c.id, batches.c.model, batches.c.held_at.is_(None)).where(
    IS_OPEN, batches.c.total > 0, batches.c.held_at.is_not(None) != _MUST_WAIT.self_group()
)
# Accounts take turns, so that one with thousands of overdue batches does not keep another's open.
_OVERDUE = (
    sa.select(batches.c.id)
    .where(IS_OPEN, batches.c.deadline <= Now())
    .order_by(sa.func.row_number().over(partition_by=batches.c.account, order_by=batches.c.deadline))
    .limit(_CHUNK)
)
_PAST_HALF_TIME = sa.select(batches.c.id).where(
    IS_OPEN,
    batches.c.deadline + batches.c.created_at <= 2 * Now(),
    sa.exists().where(ranges.c.batch == batches.c.id, ranges.c.turn >= 0),
)
_DEADLINE = sa.select(sa.cast(batches.c.deadline, sa.BigInteger)).where(batches.c.id == ranges.c.batch)
_TO_FRONT_OF_PRIORITY = (
    ranges.update().where(InIds(ranges.c.batch)).values(turn=NEAR_DEADLINE + _DEADLINE.scalar_subquery())
)
_CAN_MEET_DEADLINE = (IS_OPEN, batches.c.deadline.is_not(None), batches.c.held_at.is_(None), batches.c.total > 0)
_WITH_DEADLINES = (
    sa.select(batches.c.model, batches.c.account).where(*_CAN_MEET_DEADLINE).distinct().order_by(batches.c.model)
)
_BY_DEADLINE = (
    OPEN_BATCHES.where(*_CAN_MEET_DEADLINE)
    .where(batches.c.model == sa.bindparam("model"), batches.c.account == sa.bindparam("account"))
    .order_by(batches.c.deadline, batches.c.id)
    .limit(_MAX_DEADLINES)
)
_LOCK = lock_query(batches.c.id, batches.c.priority, batches.c.deadline)


class Timekeeping:
    def __init__(self, database: Database, doorbell: Doorbell) -> None:
        self._database = database
        self._doorbell = doorbell
        self._forecaster = Forecaster()

    def update_holds(self) -> None:
        """Hide from claims the batches that are not due or are past a budget, and release those that no longer are."""
        changes: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for batch_id, model, hold in self._read(_MISFILED):
            changes[model, hold].append(batch_id)
        for (model, hold), batch_ids in changes.items():
            for chunk in self._in_chunks(batch_ids):
                with self._database.write() as connection:
                    refile(connection, model, chunk, held_at=Now() if hold else None)
            if not hold:
                self._doorbell.ring(model)

    def expire(self) -> None:
        """End the batches whose deadlines have passed. Their finished items keep their results."""
        for (batch_id,) in self._read(_OVERDUE):
            with self._database.write() as connection:
                locked = sa.select(batches).where(batches.c.id == batch_id, IS_OPEN).with_for_update(key_share=True)
                if batch := connection.execute(locked).first():
                    end_early(connection, batch, EndReason.EXPIRED, _EXPIRED)

    def reorder(self) -> None:
        """Put the batches that are near their deadlines ahead, and return to their priority those that no longer are.

        Whatever its work, a batch with under half of its window left goes ahead of the others of its priority.
        """
        for chunk in self._in_chunks([batch_id for (batch_id,) in self._read(_PAST_HALF_TIME)]):
            with self._database.write() as connection:
                connection.execute(_LOCK, pack_ids(chunk))
                connection.execute(_TO_FRONT_OF_PRIORITY, pack_ids(chunk))
        changes = self._changes_of_nearness()
        for chunk in self._in_chunks(list(changes)):
            with self._database.write() as connection:
                locked = connection.execute(_LOCK, pack_ids(chunk))
                keys = {row.id: order_key(row.priority, row.deadline if changes[row.id] else None) for row in locked}
                set_order_keys(connection, keys)

    def _changes_of_nearness(self) -> dict[int, bool]:
        """The batches that have come near their deadlines (True), and those that have gained enough time (False)."""
        changes: dict[int, bool] = {}
        with self._database.read() as connection:
            for model, owners in groupby(connection.execute(_WITH_DEADLINES).all(), lambda row: row.model):
                if (forecast := self._forecaster.forecast(connection, model)) is None:
                    continue
                for owner in owners:
                    rows = connection.execute(_BY_DEADLINE, owner._asdict()).all()
                    near = set(forecast.near_deadline(owner.account, rows))
                    changed = (row.id for row in rows if (row.id in near) != is_near_deadline(row.order_key))
                    changes |= {batch_id: batch_id in near for batch_id in changed}
        return changes

    def _read(self, query: sa.Executable) -> Sequence[sa.Row[*tuple[Any, ...]]]:
        with self._database.read() as connection:
            return connection.execute(query).all()

    def _in_chunks(self, values: Sequence[T]) -> Iterator[Sequence[T]]:
        for start in range(0, len(values), _CHUNK):
            yield values[start : start + _CHUNK]
            self._database.yield_write_lock()
