"""A key's budget in tokens, and an account's budget in money for each calendar month in UTC, as SQL expressions."""

from datetime import UTC, date, datetime

import sqlalchemy as sa

from slackwater.store.tables import accounts, api_keys, usage

WARNING_PERCENT = 80


def today() -> date:
    """The day under which usage is counted now."""
    return datetime.now(UTC).date()


def month_start() -> date:
    return today().replace(day=1)


def next_month_at() -> float:
    """When the monthly budgets start again, in seconds since the epoch."""
    first = month_start()
    return datetime(first.year + first.month // 12, first.month % 12 + 1, 1, tzinfo=UTC).timestamp()


def _total(amount: sa.ColumnElement[int], *conditions: sa.ColumnElement[bool]) -> sa.ScalarSelect[int]:
    total = sa.cast(sa.func.coalesce(sa.func.sum(amount), 0), sa.BigInteger)
    return sa.select(total).where(*conditions).correlate_except(usage).scalar_subquery()


TOKENS_USED = _total(
    usage.c.prompt_tokens + usage.c.completion_tokens,
    usage.c.account == api_keys.c.account,
    usage.c.key_id == api_keys.c.id,
)
SPENT_THIS_MONTH = _total(
    usage.c.nanodollars,
    usage.c.account == accounts.c.id,
    usage.c.day >= sa.bindparam("month", type_=sa.Date, callable_=month_start),
)
"""In nanodollars."""

# Each CASE keeps the sum from being worked out where there is no budget.
TOKEN_BUDGET_SPENT = sa.case((api_keys.c.token_budget.is_(None), False), else_=api_keys.c.token_budget <= TOKENS_USED)
MONTHLY_BUDGET_SPENT = sa.case(
    (accounts.c.monthly_budget.is_(None), False), else_=accounts.c.monthly_budget <= SPENT_THIS_MONTH
)
