"""Tokens used and their cost, by account, key, model, tier and UTC day."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import sqlalchemy as sa

from slackwater.core.requests import Tier
from slackwater.core.results import Usage
from slackwater.store.accounts import budgets
from slackwater.store.database import Database, upsert_sums
from slackwater.store.tables import accounts, api_keys, usage
from slackwater.store.types import Key, UsageRecord

_COUNTS = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
_SUMMED = (*_COUNTS, "priced_requests", "nanodollars")
MAX_COUNT = 2**53
"""A day's counter stops here, which for a cost is $9 million, so that neither it nor a report's sum can overflow."""
GROUPS: dict[str, tuple[sa.ColumnElement[Any], ...]] = {
    "day": (usage.c.day,),
    "account": (accounts.c.name.label("account"),),
    "key": (usage.c.key_id.label("key"), api_keys.c.name.label("key_name")),
    "model": (usage.c.model,),
    "tier": (usage.c.tier,),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class UsageLine:
    """One line of a usage report. The fields that the report is not grouped by are null."""

    day: date | None = None
    account: str | None = None
    key: str | None = None
    key_name: str | None = None
    model: str | None = None
    tier: str | None = None
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    unpriced_requests: int
    """Requests whose model had no prices at the time. `cost` leaves them out."""
    cost: float | None
    """In dollars; null if none was priced."""


class UsageLedger:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, records: Iterable[UsageRecord]) -> None:
        """Count sync requests, many in one transaction. Queued ones are counted with their results."""
        if records := list(records):
            with self._database.write() as connection:
                add_usage(connection, records)

    def totals(self, account: str) -> list[UsageRecord]:
        """One record for each key, model and tier that the account has used."""
        groups = (usage.c.key_id, api_keys.c.admin, usage.c.model, usage.c.tier)
        query = (
            sa.select(*groups, *(sa.cast(sa.func.sum(usage.c[name]), sa.BigInteger).label(name) for name in _COUNTS))
            .join_from(usage, api_keys, api_keys.c.id == usage.c.key_id)
            .where(usage.c.account == account)
            .group_by(*groups)
            .order_by(*groups)
        )
        with self._database.read() as connection:
            return [
                UsageRecord(
                    Key(row.key_id, account, row.admin),
                    row.model,
                    Tier(row.tier),
                    Usage(row.prompt_tokens, row.cached_tokens, row.completion_tokens),
                    row.requests,
                )
                for row in connection.execute(query)
            ]

    def report(
        self, by: Sequence[str], first: date | None = None, last: date | None = None, account: str | None = None
    ) -> list[UsageLine]:
        """`by` has names from `GROUPS`. The days are UTC's, and both are included. `account` is an account's id."""
        groups = [column for name in by for column in GROUPS[name]]
        query = (
            sa.select(*groups, *(sa.cast(sa.func.sum(usage.c[name]), sa.BigInteger).label(name) for name in _SUMMED))
            .join_from(usage, accounts, accounts.c.id == usage.c.account)
            .join(api_keys, api_keys.c.id == usage.c.key_id)
            .where(usage.c.day.between(first or date.min, last or date.max))
            .where(sa.true() if account is None else usage.c.account == account)
            .group_by(*groups)
            .order_by(*groups)
        )
        with self._database.read() as connection:
            return [_to_line(**row._asdict()) for row in connection.execute(query) if row.requests]


def _to_line(*, priced_requests: int, nanodollars: int, **fields: Any) -> UsageLine:
    cost = nanodollars / 1e9 if priced_requests else None
    return UsageLine(**fields, unpriced_requests=fields["requests"] - priced_requests, cost=cost)


def add_usage(connection: sa.Connection, records: Iterable[UsageRecord]) -> None:
    sums: dict[tuple[str, str, str, str], Counter[str]] = defaultdict(Counter)
    for record in records:
        sums[record.key.account, record.key.id, record.model, record.tier.value].update(
            requests=record.requests,
            prompt_tokens=record.usage.prompt_tokens,
            cached_tokens=record.usage.cached_tokens,
            completion_tokens=record.usage.completion_tokens,
            priced_requests=0 if record.nanodollars is None else record.requests,
            nanodollars=record.nanodollars or 0,
        )
    add = upsert_sums(connection, usage, _SUMMED, cap=MAX_COUNT)
    day = budgets.today()
    # Rows are locked in one order, or two flushes would deadlock.
    for (account, key_id, model, tier), counts in sorted(sums.items()):
        capped = {name: min(max(count, 0), MAX_COUNT) for name, count in counts.items()}
        connection.execute(
            add, {"account": account, "key_id": key_id, "model": model, "tier": tier, "day": day, **capped}
        )
