"""Announces that an account has spent 80%, or all, of its monthly budget."""

import sqlalchemy as sa

from slackwater.core.events import BudgetState, EventType
from slackwater.store.accounts.budgets import SPENT_THIS_MONTH, WARNING_PERCENT, month_start
from slackwater.store.accounts.keys import ADMIN_ACCOUNT
from slackwater.store.codec import encode_budget_state
from slackwater.store.database import Database
from slackwater.store.queue.events import NewEvent, announce, hidden_batch
from slackwater.store.tables import accounts

_EVENTS = {WARNING_PERCENT: EventType.BUDGET_WARNING, 100: EventType.BUDGET_EXHAUSTED}
_BUDGETS = sa.select(accounts, SPENT_THIS_MONTH.label("spent")).where(accounts.c.monthly_budget.is_not(None))
_OPERATORS = sa.select(accounts.c.id).where(accounts.c.name == ADMIN_ACCOUNT)


def announce_budgets(database: Database) -> None:
    """Each threshold is announced once, to the account's endpoints and the operator's.

    It is announced again if it is reached again, in a new month or under a higher budget.
    """
    month = month_start()
    with database.read() as connection:
        budgets = connection.execute(_BUDGETS).all()
    for account in budgets:
        reached = max((each for each in _EVENTS if 100 * account.spent >= each * account.monthly_budget), default=0)
        announced = account.announced_percent if account.announced_month == month else 0
        if reached == announced:
            continue
        # Of several tasks processes, only the first finds the row as it was read.
        unchanged = accounts.update().where(
            accounts.c.id == account.id,
            accounts.c.announced_percent == account.announced_percent,
            accounts.c.announced_month.is_not_distinct_from(account.announced_month),
        )
        state = BudgetState(account.name, f"{month:%Y-%m}", account.monthly_budget / 1e9, account.spent / 1e9)
        kinds = [kind for percent, kind in _EVENTS.items() if announced < percent <= reached]
        with database.write() as connection:
            first = connection.execute(unchanged.values(announced_month=month, announced_percent=reached)).rowcount
            for receiver in {account.id, *connection.scalars(_OPERATORS)} if first and kinds else ():
                batch = hidden_batch(connection, receiver, "budget", details=encode_budget_state(state))
                announce(connection, [NewEvent(batch, kind) for kind in kinds])
