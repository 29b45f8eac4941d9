"""Which due deliveries are sent next, so that accounts share the senders. It costs the same at any backlog.

Each query below has only a lower bound and its index's order, and the caller drops the rows that it runs on into. With
an equality, PostgreSQL may walk the index of due times instead, through another account's whole backlog.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from slackwater.store.database import Now
from slackwater.store.tables import DELIVERY_ACCOUNT, accounts, deliveries
from slackwater.store.types import DeliveryState

MAX_UNSTARTED = 16
"""An account's leases that no sender has begun on. Another account's next lease waits behind these for the database."""
_OLDEST = 128
_MOST_RECEIVERS = 64
"""How many of an account's receivers are looked at when its oldest deliveries are all for receivers that are full."""

IS_DUE = deliveries.c.due_at <= Now()
_IN_FLIGHT = sa.select(
    DELIVERY_ACCOUNT.label("account"), deliveries.c.receiver, deliveries.c.state, IS_DUE.label("due")
).where(deliveries.c.state.in_((DeliveryState.HANDED_OUT.value, DeliveryState.SENDING.value)))
_PENDING = sa.select(
    deliveries.c.id, deliveries.c.state, deliveries.c.receiver, DELIVERY_ACCOUNT.label("account"), IS_DUE.label("due")
).where(deliveries.c.due_at.is_not(None))
_BY_ACCOUNT = _PENDING.order_by(DELIVERY_ACCOUNT, deliveries.c.due_at)
_BY_RECEIVER = _PENDING.order_by(deliveries.c.receiver, deliveries.c.due_at)
_FIRST_DUE_AT = (
    _BY_ACCOUNT.with_only_columns(sa.case((accounts.c.id == DELIVERY_ACCOUNT, deliveries.c.due_at)))
    # SQLite seeks in an index of an expression only for a value that has no type affinity, as a column has.
    .where(accounts.c.id.concat("") <= DELIVERY_ACCOUNT)
    .correlate(accounts)
    .limit(1)
    .scalar_subquery()
)
_ACCOUNTS_DUE = sa.select(accounts.c.id).where(Now() >= _FIRST_DUE_AT).order_by(_FIRST_DUE_AT)


def choose_due(connection: sa.Connection, in_flight: int, per_receiver: int) -> dict[int, str]:
    """The ids and states of the deliveries to hand out. The account with the fewest in flight goes first.

    An attempt cannot be cut short, so an account gets another sender only while it has fewer than are left free. Alone
    it has half of `in_flight`, and the next account always finds some.
    """
    sending = [row for row in connection.execute(_IN_FLIGHT) if not row.due]
    by_account, by_receiver = Counter(row.account for row in sending), Counter(row.receiver for row in sending)
    unstarted = Counter(row.account for row in sending if row.state == DeliveryState.HANDED_OUT)
    due = {account: _due(connection, account, per_receiver) for account in connection.scalars(_ACCOUNTS_DUE).all()}
    chosen: dict[int, str] = {}
    while due:
        account = min(due, key=by_account.__getitem__)
        if by_account[account] >= in_flight - len(sending) - len(chosen):
            break
        row = next(
            (row for row in due[account] if row.id not in chosen and by_receiver[row.receiver] < per_receiver), None
        )
        if row is None or unstarted[account] >= MAX_UNSTARTED:
            del due[account]
            continue
        chosen[row.id] = row.state
        by_account[account] += 1
        unstarted[account] += 1
        by_receiver[row.receiver] += 1
    return chosen


def _due(connection: sa.Connection, account: str, per_receiver: int) -> Iterator[Any]:
    """An account's oldest due deliveries, and then each receiver's, which a backlog for another may have hidden."""
    rows = connection.execute(_BY_ACCOUNT.where(account <= DELIVERY_ACCOUNT).limit(_OLDEST)).all()
    yield from (oldest := [row for row in rows if row.account == account and row.due])
    if len(oldest) < _OLDEST:
        return
    after = account  # Each of its receivers starts with this.
    for _ in range(_MOST_RECEIVERS):
        rows = connection.execute(_BY_RECEIVER.where(deliveries.c.receiver > after).limit(per_receiver)).all()
        yield from (row for row in rows if row.account == account and row.due)
        if len(rows) < per_receiver or rows[-1].account != account:
            return
        after = rows[-1].receiver
