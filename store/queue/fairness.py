"""Which items a claim takes: each comes from the waiting account that has had the least work for its weight.

Leased items count too. A model's *virtual time* is the lowest counter among the accounts that were waiting at its
latest claim. An account that is below it has been idle or held, and is lifted to the others' level, so that it has no
credit for the time it was away.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from slackwater.store.bulk import InIds, pack_ids, update_columns
from slackwater.store.queue import reservations, work
from slackwater.store.queue.filing import suffixes
from slackwater.store.queue.ready import CLAIM_ORDER, ReadyItem, ready_items
from slackwater.store.tables import account_turns, accounts, models, ranges

_DELETE_RANGES = ranges.delete().where(InIds(ranges.c.id))
_SERVED = (
    account_turns.update()
    .where(account_turns.c.model == sa.bindparam("of_model"), account_turns.c.account == sa.bindparam("of_account"))
    .values(turn=sa.bindparam("at_turn"))
)
_SET_VIRTUAL_TIME = models.update().where(models.c.name == sa.bindparam("model"))


class Waiting(NamedTuple):
    """An account that has ready items."""

    turn: int
    """The turn at which it was last served."""
    weight: float
    has_budget: bool


@cache
def _waiting_accounts(known: tuple[str, ...]) -> sa.Select[*tuple[Any, ...]]:
    # As a scalar subquery this is one index probe per account; PostgreSQL may turn EXISTS into a scan of ranges.
    has_range = (
        sa.select(ranges.c.id)
        .where(ranges.c.model == account_turns.c.model, ranges.c.account == account_turns.c.account + suffix)
        .order_by(*CLAIM_ORDER)
        .limit(1)
        .scalar_subquery()
        .is_not(None)
        for suffix in known
    )
    return (
        sa.select(account_turns.c.account, account_turns.c.turn, accounts.c.weight, reservations.HAS_BUDGET)
        .where(account_turns.c.model == sa.bindparam("model"), accounts.c.id == account_turns.c.account)
        .where(sa.or_(*has_range))
    )


def waiting_accounts(connection: sa.Connection, model: str) -> dict[str, Waiting]:
    """The accounts with ready items that this release can run."""
    rows = connection.execute(_waiting_accounts(suffixes()), {"model": model})
    return {account: Waiting(*rest) for account, *rest in rows}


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
    budgeted = [account for account, each in waiting.items() if each.has_budget]
    budgets = reservations.lock_and_read(connection, budgeted, model)
    counters = work.Counters(connection, model)
    contended = len(waiting) > 1
    leased_work = work.leased_work(connection, model, counters) if contended else {}
    leased = {account: leased_work.get(account, 0.0) / each.weight for account, each in waiting.items()}
    settled = {account: counters.settled.get(account, 0.0) for account in waiting}
    if active := [account for account in waiting if virtual_time is not None and settled[account] >= virtual_time]:
        # Not to an expected figure that may prove too high, nor to the counter of an account that is far ahead.
        least_expected = min(settled[account] + leased[account] for account in active)
        level = min(least_expected, max(settled[account] for account in active))
    else:
        # What an account used while no other was waiting is not held against it. 1 is above a new account's counter.
        level = max([1.0, *counters.settled.values()])
    behind = [account for account in waiting.keys() - active if settled[account] < level]
    allocation.lifts = {account: level - settled[account] for account in behind}
    settled |= dict.fromkeys(behind, level)

    order = [(settled[account] + leased[account], each.turn, account) for account, each in waiting.items()]
    heapq.heapify(order)
    ready: dict[str, Iterator[ReadyItem]] = {}
    room = limit
    while order:
        expected, _, account = order[0]
        budget = budgets.get(account)
        if account not in ready:
            page, blocked_keys = room // len(order) + 1, budget.blocked_keys if budget else None
            ready[account] = ready_items(connection, model, account, page, blocked_keys, estimates=contended)
        if (budget and budget.account_blocked) or (item := next(ready[account], None)) is None:
            heapq.heappop(order)
            if budget and (budget.account_blocked or budget.blocked_keys):
                del settled[account]  # It must not hold the virtual time back while its budget keeps it waiting.
            continue
        # The claim ends at an item that does not fit. If smaller items could pass it, it might never run.
        if item.sequences > room and allocation.items:
            allocation.virtual_time = min(settled.values())
            break
        room = max(room - item.sequences, 0)
        allocation.items.append(item)
        allocation.account_turns[account] = turn = turn + 1
        if budget:
            budget.reserve(item.range.key_id, model, item.range.max_sequence_tokens, item.sequences)
        if contended:
            expected += counters.expected(account, item.estimate) / waiting[account].weight
            heapq.heapreplace(order, (expected, turn, account))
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
