"""Which items a claim takes: round-robin between accounts, and round-robin between each account's batches.

It reads rows that each hold a range of ready positions and never the items, so the depth of the queue costs nothing.
A *turn* is a model's count of claimed items. Accounts and ranges record the turn at which they were last served, and
the lowest goes first.
"""

from collections import deque
from dataclasses import dataclass

import sqlalchemy as sa

from slackwater.store.tables import account_turns, ranges

URGENT = -(1 << 40)
"""A range whose batch is near its deadline has the turn `URGENT + deadline`, which keeps it first in its account."""

_ACCOUNTS_WITH_WORK = (
    sa.select(account_turns.c.account)
    .where(
        account_turns.c.model == sa.bindparam("model"),
        # As a scalar subquery this is one index probe per account; PostgreSQL may turn EXISTS into a scan of ranges.
        sa.select(ranges.c.id)
        .where(ranges.c.model == account_turns.c.model, ranges.c.account == account_turns.c.account)
        .order_by(ranges.c.turn, ranges.c.id)
        .limit(1)
        .scalar_subquery()
        .is_not(None),
    )
    .order_by(account_turns.c.turn, account_turns.c.account)
    .limit(sa.bindparam("limit"))
)
_NEXT_RANGES = (
    sa.select(ranges.c.id, ranges.c.account, ranges.c.batch, ranges.c.start, ranges.c.stop, ranges.c.turn)
    .where(ranges.c.model == sa.bindparam("model"), ranges.c.account == sa.bindparam("account"))
    .order_by(ranges.c.turn, ranges.c.id)
    .limit(sa.bindparam("limit"))
)


@dataclass(slots=True)
class Allocation:
    """The part of a range that one claim takes: its first `taken` positions."""

    range_id: int
    account: str
    batch: int
    start: int
    stop: int
    last_turn: int = 0
    taken: int = 0
    turn: int = 0
    """The turn at which its last position was allocated."""

    @property
    def next_start(self) -> int:
        return self.start + self.taken


def allocate(connection: sa.Connection, model: str, limit: int, turn: int) -> list[Allocation]:
    """Allocate up to `limit` positions, one per turn after `turn`. The result is sorted by turn."""
    accounts = connection.scalars(_ACCOUNTS_WITH_WORK, {"model": model, "limit": limit}).all()
    most = limit - len(accounts) + 1
    per_account: deque[deque[Allocation]] = deque()
    for account in accounts:
        rows = connection.execute(_NEXT_RANGES, {"model": model, "account": account, "limit": most})
        if pending := deque(Allocation(*row) for row in rows):
            per_account.append(pending)
    allocations = [allocation for pending in per_account for allocation in pending]
    last_turn = turn + limit
    while per_account and turn < last_turn:
        turn += 1
        pending = per_account.popleft()
        allocation = pending.popleft()
        allocation.taken += 1
        allocation.turn = turn
        if allocation.next_start < allocation.stop:
            (pending.appendleft if allocation.last_turn < 0 else pending.append)(allocation)
        if pending:
            per_account.append(pending)
    return sorted((each for each in allocations if each.taken), key=lambda each: each.turn)


def advance(connection: sa.Connection, model: str, allocations: list[Allocation]) -> None:
    """Remove the allocations from their ranges, and move those ranges and their accounts to the back of the queue."""
    if exhausted := [each.range_id for each in allocations if each.next_start == each.stop]:
        connection.execute(ranges.delete().where(ranges.c.id.in_(exhausted)))
    for allocation in allocations:
        if allocation.next_start < allocation.stop:
            move = ranges.update().where(ranges.c.id == allocation.range_id)
            connection.execute(
                move, {"start": allocation.next_start, "turn": min(allocation.last_turn, 0) or allocation.turn}
            )
    for account, turn in {allocation.account: allocation.turn for allocation in allocations}.items():
        served = account_turns.update().where(account_turns.c.model == model, account_turns.c.account == account)
        connection.execute(served, {"turn": turn})
