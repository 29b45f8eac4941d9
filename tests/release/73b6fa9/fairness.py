"""Which positions a claim takes: accounts in turn, and within an account its batches in turn.

It reads rows that each hold a range of ready positions and never the items, so the depth of the queue costs nothing.
"""

from collections import deque
from dataclasses import dataclass

import sqlalchemy as sa

from slackwater.store.tables import account_turns, ranges

URGENT = -(1 << 40)
"""Plus its deadline, the turn of a range that goes before all others of its account until it is spent."""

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
class Share:
    """The first `taken` positions of a range."""

    range_id: int
    account: str
    batch: int
    start: int
    stop: int
    last_turn: int = 0
    taken: int = 0
    turn: int = 0
    """The turn at which its last position was dealt."""


def deal(connection: sa.Connection, model: str, limit: int, turn: int) -> list[Share]:
    """Deal out up to `limit` positions, one per turn after `turn`. The shares come back oldest turn first."""
    accounts = connection.scalars(_ACCOUNTS_WITH_WORK, {"model": model, "limit": limit}).all()
    most = limit - len(accounts) + 1
    lines: deque[deque[Share]] = deque()
    for account in accounts:
        rows = connection.execute(_NEXT_RANGES, {"model": model, "account": account, "limit": most})
        if line := deque(Share(*row) for row in rows):
            lines.append(line)
    shares = [share for line in lines for share in line]
    last_turn = turn + limit
    while lines and turn < last_turn:
        turn += 1
        line = lines.popleft()
        share = line.popleft()
        share.taken += 1
        share.turn = turn
        if share.start + share.taken < share.stop:
            (line.appendleft if share.last_turn < 0 else line.append)(share)
        if line:
            lines.append(line)
    return sorted((share for share in shares if share.taken), key=lambda share: share.turn)


def advance(connection: sa.Connection, model: str, shares: list[Share]) -> None:
    """Take the shares out of their ranges, and send those ranges and their accounts to the back of the line."""
    if spent := [share.range_id for share in shares if share.start + share.taken == share.stop]:
        connection.execute(ranges.delete().where(ranges.c.id.in_(spent)))
    for share in shares:
        if share.start + share.taken < share.stop:
            move = ranges.update().where(ranges.c.id == share.range_id)
            connection.execute(
                move, {"start": share.start + share.taken, "turn": min(share.last_turn, 0) or share.turn}
            )
    for account, turn in {share.account: share.turn for share in shares}.items():
        served = account_turns.update().where(account_turns.c.model == model, account_turns.c.account == account)
        connection.execute(served, {"turn": turn})
