"""Which items a claim takes: each comes from the waiting account that has had the least work, counting leased items.

A model's *virtual time* is the lowest counter among the accounts that were waiting at its latest claim. An account
that is below it has been idle, and is lifted to the others' level, so that it has no credit for the time it was away.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

import sqlalchemy as sa

from slackwater.store.bulk import InIds, pack_ids, update_columns
from slackwater.store.queue import work
from slackwater.store.queue.ready import ReadyItem, ready_items
from slackwater.store.queue.versions import suffixes
from slackwater.store.tables import account_turns, models, ranges

URGENT = -(1 << 40)
"""A range whose batch is near its deadline has the turn `URGENT + deadline`, which keeps it first in its account."""

_DELETE_RANGES = ranges.delete().where(InIds(ranges.c.id))
_SERVED = (
    account_turns.update()
    .where(account_turns.c.model == sa.bindparam("of_model"), account_turns.c.account == sa.bindparam("of_account"))
    .values(turn=sa.bindparam("at_turn"))
)
_SET_VIRTUAL_TIME = models.update().where(models.c.name == sa.bindparam("model"))


@cache
def _waiting_accounts(known: tuple[str, ...]) -> sa.Select[str, int]:
    # As a scalar subquery this is one index probe per account; PostgreSQL may turn EXISTS into a scan of ranges.
    has_range = (
        sa.select(ranges.c.id)
        .where(ranges.c.model == account_turns.c.model, ranges.c.account == account_turns.c.account + suffix)
        .order_by(ranges.c.turn, ranges.c.id)
        .limit(1)
        .scalar_subquery()
        .is_not(None)
        for suffix in known
    )
    of_model = account_turns.c.model == sa.bindparam("model")
    return sa.select(account_turns.c.account, account_turns.c.turn).where(of_model, sa.or_(*has_range))


def waiting_accounts(connection: sa.Connection, model: str) -> dict[str, int]:
    """The accounts with ready items that this release can run, and the turn at which each was last served."""
    return dict(connection.execute(_waiting_accounts(suffixes()), {"model": model}).all())


@dataclass(slots=True)
class Allocation:
    """What one claim takes, and what it changes about the order of the next."""

    items: list[ReadyItem] = field(default_factory=list)
    account_turns: dict[str, int] = field(default_factory=dict)
    lifts: dict[str, float] = field(default_factory=dict)
    """What is added to the counter of each account that was idle."""
    virtual_time: float | None = None
    """None when the claim left nothing waiting."""


def allocate(connection: sa.Connection, model: str, limit: int, turn: int, virtual_time: float | None) -> Allocation:
    """Choose items of up to `limit` sequences in all, and at least one, each at the next turn after `turn`."""
    allocation = Allocation()
    if not (waiting := waiting_accounts(connection, model)):
        return allocation
    counters = work.Counters(connection, model)
    contended = len(waiting) > 1
    leased = work.leased_work(connection, model, counters) if contended else {}
    settled = {account: counters.settled.get(account, 0.0) for account in waiting}
    if active := [account for account in waiting if virtual_time is not None and settled[account] >= virtual_time]:
        # Not to an expected figure that may prove too high, nor to the counter of an account that is far ahead.
        least_expected = min(settled[account] + leased.get(account, 0.0) for account in active)
        level = min(least_expected, max(settled[account] for account in active))
    else:
        # What an account used while no other was waiting is not held against it. 1 is above a new account's counter.
        level = max([1.0, *counters.settled.values()])
    behind = [account for account in waiting.keys() - active if settled[account] < level]
    allocation.lifts = {account: level - settled[account] for account in behind}
    settled |= dict.fromkeys(behind, level)

    order = [(settled[account] + leased.get(account, 0.0), served, account) for account, served in waiting.items()]
    heapq.heapify(order)
    ready: dict[str, Iterator[ReadyItem]] = {}
    room = limit
    while order:
        expected, _, account = order[0]
        if account not in ready:
            ready[account] = ready_items(connection, model, account, room // len(order) + 1, estimates=contended)
        if (item := next(ready[account], None)) is None:
            heapq.heappop(order)
            continue
        # The claim ends at an item that does not fit. If smaller items could pass it, it might never run.
        if item.sequences > room and allocation.items:
            allocation.virtual_time = min(settled.values())
            break
        room = max(room - item.sequences, 0)
        allocation.items.append(item)
        allocation.account_turns[account] = turn = turn + 1
        if contended:
            heapq.heapreplace(order, (expected + counters.expected(account, item.estimate), turn, account))
    return allocation


def advance(connection: sa.Connection, model: str, allocation: Allocation, turn: int) -> None:
    """Remove the items from their ranges, and move those ranges and their accounts to the back of the queue."""
    moved = {item.range: (item.position + 1, at) for at, item in enumerate(allocation.items, turn + 1)}
    if exhausted := [each.id for each, (start, _) in moved.items() if start == each.stop]:
        connection.execute(_DELETE_RANGES, pack_ids(exhausted))
    if rest := [(each.id, start, min(each.turn, 0) or at) for each, (start, at) in moved.items() if start < each.stop]:
        ids, starts, turns = zip(*rest, strict=True)
        update_columns(connection, ranges, ids, {"start": starts, "turn": turns})
    if served := allocation.account_turns.items():
        connection.execute(_SERVED, [{"of_model": model, "of_account": each, "at_turn": at} for each, at in served])
    connection.execute(_SET_VIRTUAL_TIME, {"model": model, "virtual_time": allocation.virtual_time})
    work.lift(connection, model, allocation.lifts)
